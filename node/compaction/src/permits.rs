//! Limits how many jobs of each kind run at once. Each kind has permits of its own, so long merges cannot keep
//! conversions from running.

use eddyline_api::{Error, Result};
use tokio::sync::{Semaphore, SemaphorePermit};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum JobKind {
    Convert,
    Settle,
    Expire,
    Merge,
}

impl JobKind {
    pub const ALL: [Self; 4] = [Self::Convert, Self::Settle, Self::Expire, Self::Merge];

    pub(crate) fn name(self) -> &'static str {
        ["convert", "settle", "expire", "merge"][self as usize]
    }
}

/// One semaphore per job kind. Each job's memory is bounded, so the permits bound the compactor's total memory.
pub struct Permits {
    limits: [usize; JobKind::ALL.len()],
    semaphores: [Semaphore; JobKind::ALL.len()],
}

impl Permits {
    pub fn new(conversions: usize) -> Self {
        let limits = [conversions, 1, 1, conversions.div_ceil(2)];
        Self { limits, semaphores: limits.map(Semaphore::new) }
    }

    /// The most jobs of this kind that can run at once.
    pub fn concurrency(&self, kind: JobKind) -> usize {
        self.limits[kind as usize] + usize::from(self.may_borrow(kind))
    }

    /// Whether a job of this kind may borrow the merge permit. Only conversions may, and only if they have a single
    /// permit of their own, because one conversion at a time cannot keep up with a busy writer. A waiting merge gets
    /// the permit back when the conversion that borrowed it ends.
    fn may_borrow(&self, kind: JobKind) -> bool {
        kind == JobKind::Convert && self.limits[kind as usize] == 1
    }

    /// Waits until a job of this kind may start.
    pub async fn permit(&self, kind: JobKind) -> Result<SemaphorePermit<'_>> {
        let permit = tokio::select! {
            biased;
            own = self.semaphores[kind as usize].acquire() => own,
            borrowed = self.semaphores[JobKind::Merge as usize].acquire(), if self.may_borrow(kind) => borrowed,
        };
        permit.map_err(Error::internal)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn free_permit(permits: &Permits, kind: JobKind) -> Option<SemaphorePermit<'_>> {
        permits.permit(kind).now_or_never().map(Result::unwrap)
    }

    #[test]
    fn a_second_conversion_borrows_the_permit_of_a_merge_until_one_asks_for_it() {
        let permits = Permits::new(1);
        let _own = free_permit(&permits, JobKind::Convert).unwrap();
        let borrowed = free_permit(&permits, JobKind::Convert).unwrap();
        let mut merge = Box::pin(permits.permit(JobKind::Merge));
        assert!((&mut merge).now_or_never().is_none());

        drop(borrowed);
        assert!(free_permit(&permits, JobKind::Convert).is_none());
        assert!(merge.now_or_never().is_some());
    }

    #[test]
    fn conversions_with_two_permits_borrow_none() {
        let permits = Permits::new(2);
        let kinds = [JobKind::Convert, JobKind::Convert, JobKind::Convert, JobKind::Merge];
        assert_eq!(kinds.map(|kind| free_permit(&permits, kind)).map(|it| it.is_some()), [true, true, false, true]);
    }
}
