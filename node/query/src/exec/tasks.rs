//! Runs a query's reads on several threads.

use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use futures::future::try_join_all;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

/// The least work that is worth a task of its own. The unit is about the work of reading one page.
const TASK_WEIGHT: usize = 16;

/// Runs `work` as a separate task, so that it can use another thread. Dropping the future cancels the task.
pub async fn in_parallel<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    SpawnedTask::spawn(work).join_unwind().await.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
}

/// Runs `work` on each of `items`, which come with their weights, and returns the results in order. Light items share a
/// task, since starting one takes longer than reading a cached page. At most `tasks` tasks run at once.
pub fn in_batches<Item: Send + 'static, T: Send + 'static, Work: Future<Output = Result<T>> + Send + 'static>(
    items: impl IntoIterator<Item = (Item, usize)>,
    tasks: usize,
    work: impl Fn(Item) -> Work + Clone + Send + 'static,
) -> BoxStream<'static, Result<T>> {
    let (mut batches, mut room) = (Vec::<Vec<Item>>::new(), 0_usize);
    for (item, weight) in items {
        match batches.last_mut().filter(|_| weight <= room) {
            Some(batch) => batch.push(item),
            None => {
                batches.push(vec![item]);
                room = TASK_WEIGHT;
            }
        }
        room = room.saturating_sub(weight);
    }
    let is_single = batches.len() == 1;
    let run = move |batch: Vec<Item>| {
        let results = try_join_all(batch.into_iter().map(work.clone()));
        if is_single { results.boxed() } else { in_parallel(results).boxed() }
    };
    let results = stream::iter(batches).map(run).buffered(tasks);
    results.map_ok(|results| stream::iter(results).map(Ok)).try_flatten().boxed()
}
