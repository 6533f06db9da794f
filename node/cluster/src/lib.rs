//! Cluster membership, reader pins, and calls between nodes.
//!
//! Every node writes a *heartbeat* to the catalog, and reads from the catalog which other nodes are live
//! ([`Membership`]). The oldest live node is the *leader*, and runs the background work that only one node needs to do.
//! There is no election: two leaders at once duplicate work, but do no harm.
//!
//! Every reader holds a [`Pin`], which records when the reader began. The heartbeat reports the node's oldest pin, and
//! garbage collection keeps every object that was retired after that time. If a node stops sending heartbeats, its pins
//! *lapse*: they no longer hold back garbage collection.
//!
//! [`Peers`] makes the calls between nodes, over a [`Transport`] that the binary provides.

mod membership;
mod peers;
mod pins;
mod query_load;

pub use membership::{Applicant, Membership, Role};
pub use peers::{LogEntries, LogLength, PeerRequest, Peers, Transport, Tunnel};
pub use pins::Pin;
pub use query_load::RunningQuery;
