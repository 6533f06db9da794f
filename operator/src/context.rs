//! The state that all reconcilers share.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use eddyline_crds::{Cluster, Stream, Table};
use k8s_openapi::NamespaceResourceScope;
use kube::runtime::events::{Event, EventType, Recorder};
use kube::runtime::reflector::Store;
use kube::{Api, Resource, ResourceExt};
use parking_lot::Mutex;

use crate::apply::Applied;
use crate::cluster::Role;
use crate::cluster::scaling::History;
use crate::managers;
use crate::nodes::Connection;
use crate::run::Flags;

/// An unused [`ResourceState`] is dropped after this long. It must exceed the interval between reconciliations of a
/// resource that still exists.
const FORGET_AFTER: Duration = Duration::from_secs(3_600);

/// The Kubernetes client, and the namespaces that the operator works in.
#[derive(Clone)]
pub struct Scope {
    pub kube: kube::Client,
    pub own_namespace: String,
    pub watched: Option<String>,
}

impl Scope {
    pub fn watched<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        self.watched
            .as_ref()
            .map_or_else(|| Api::all(self.kube.clone()), |namespace| Api::namespaced(self.kube.clone(), namespace))
    }

    /// The API for kind `K` in the namespace of `neighbour`.
    pub fn in_namespace_of<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
        &self,
        neighbour: &impl Resource,
    ) -> Api<K> {
        Api::namespaced(self.kube.clone(), &neighbour.namespace().unwrap_or_default())
    }
}

pub struct Context {
    pub scope: Scope,
    pub flags: Flags,
    pub clusters: Store<Cluster>,
    pub tables: Store<Table>,
    pub streams: Store<Stream>,
    pub recorder: Recorder,
    /// Which of `scope.own_namespace` and `scope.watched` are being deleted. While either is, the operator adds no
    /// finalizers: the deletion may take away the operator or its rights, and nobody would then remove the finalizers.
    pub terminating: Mutex<HashSet<String>>,
    /// Each resource's state and when it was last used, by the resource's uid.
    pub memories: Mutex<HashMap<String, (Instant, ResourceState)>>,
}

/// In-memory state kept for one resource between reconciliations. Losing it is harmless: at worst, a write is repeated
/// or a scale-down or the end of a token's overlap is delayed.
#[derive(Default)]
pub struct ResourceState {
    pub failures: u32,
    pub status_written: Option<Instant>,
    pub applied: Applied,
    pub connection: Option<Connection>,
    pub managers: managers::Sent,
    pub scaling: HashMap<Role, History>,
    /// The revision of the last token file that all servers had loaded.
    pub loaded_tokens: String,
}

impl Context {
    pub fn is_leaving(&self) -> bool {
        !self.terminating.lock().is_empty()
    }

    pub fn with_state<T>(&self, object: &impl Resource, access: impl FnOnce(&mut ResourceState) -> T) -> T {
        let (mut memories, uid) = (self.memories.lock(), object.uid().unwrap_or_default());
        if !memories.contains_key(&uid) {
            memories.retain(|_, (used, _)| used.elapsed() < FORGET_AFTER);
        }
        let (used, memory) = memories.entry(uid).or_insert_with(|| (Instant::now(), ResourceState::default()));
        *used = Instant::now();
        access(memory)
    }

    /// Logs an event, and publishes it to Kubernetes. A failure to publish is only logged.
    pub async fn publish_event(
        &self,
        object: &impl Resource<DynamicType = ()>,
        type_: EventType,
        reason: &str,
        note: &str,
    ) {
        tracing::info!(namespace = object.namespace(), name = object.name_any(), reason, "{note}");
        let note = Some(note[..note.floor_char_boundary(1_000)].to_owned());
        // kube's `Recorder` treats events that differ only in `note` as repeats of one event. Put the start of the note
        // in `action` too, to keep them apart.
        let action = format!("{reason}: {:.80}", note.as_deref().unwrap_or_default());
        let event = Event {
            type_,
            reason: reason.into(),
            note,
            action: action[..action.floor_char_boundary(120)].into(),
            secondary: None,
        };
        if let Err(error) = self.recorder.publish(&event, &object.object_ref(&())).await {
            tracing::warn!(%error, "cannot publish an event");
        }
    }
}
