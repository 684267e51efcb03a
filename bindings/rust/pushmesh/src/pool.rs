//! A worker's view of the servers that come and go.

use std::num::NonZeroU64;

use crate::call::{Kind, Submission};
use crate::ffi::{self, check};
use crate::{Call, LiveServers, Node, Result, Worker, sys};

impl Worker {
    /// The ranks of the live servers, ascending. A server is live from its arrival until this
    /// worker has lost it, or it [drains](crate::Server::drain) or closes.
    pub fn server_ranks(&self) -> Vec<usize> {
        let mut ranks = vec![0; self.num_servers()];
        // SAFETY: The worker is live, and `ranks` has the capacity that is stated.
        let count = unsafe {
            sys::pushmesh_worker_server_ranks(
                self.raw_worker(),
                ranks.as_mut_ptr(),
                ranks.len() as u64,
            )
        };
        ranks.into_iter().take(count as usize).map(|rank| rank as usize).collect()
    }

    /// A number that differs for each server that has had `rank`, and so tells a replacement from
    /// its predecessor. There is none unless a server with that rank is live.
    pub fn server_incarnation(&self, rank: usize) -> Option<NonZeroU64> {
        let rank = rank.try_into().ok()?;
        // SAFETY: The worker is live.
        NonZeroU64::new(unsafe { sys::pushmesh_worker_server_incarnation(self.raw_worker(), rank) })
    }

    /// Ends when the [live servers](Self::server_ranks) are not just `known`, which may be at once.
    /// Pass the last result, and no change is missed. It has no [time-out](Call::timeout) unless it
    /// is given one.
    ///
    /// ```
    /// # let job = pushmesh::LocalJob::open(1, 2)?;
    /// # let (worker, servers) = (&job.workers[0], &job.servers);
    /// let known = worker.server_ranks();
    /// servers[0].drain()?;
    /// assert_eq!(worker.watch_servers(&known).run()?.ranks, [1]);
    /// # Ok::<(), pushmesh::Error>(())
    /// ```
    pub fn watch_servers<'a>(&'a self, known: &'a [usize]) -> Call<'a, WatchServers<'a>, ()> {
        Call::bare(WatchServers { node: self, known })
    }
}

/// See [`Worker::watch_servers`].
#[derive(Debug)]
pub struct WatchServers<'a> {
    node: &'a Node,
    known: &'a [usize],
}

impl Kind for WatchServers<'_> {
    type Output = LiveServers;

    fn node(&self) -> &Node {
        self.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        let known = self.known.iter().copied().map(ffi::rank).collect::<Result<Vec<_>>>()?;
        // SAFETY: The worker is live, and so is all that `s` points to. The call copies `known`.
        check(|error| unsafe {
            sys::pushmesh_worker_watch_servers(
                self.node.raw_worker(),
                known.as_ptr(),
                known.len() as u64,
                s.options,
                s.op,
                error,
            )
        })
    }
}
