use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::call::{Outcome, Succeeded};
use crate::op::Repeated;
use crate::{Paths, ffi, sys};

/// What a server answered, besides the tensors.
pub struct Reply {
    op: Source,
    index: u64,
}

enum Source {
    Own(Succeeded),
    Shared(Arc<Succeeded>),
}

impl Outcome for Reply {
    type Seed = ();

    #[inline]
    fn new(op: Succeeded, (): ()) -> Self {
        Self { op: Source::Own(op), index: 0 }
    }
}

impl Reply {
    fn raw(&self) -> &sys::pushmesh_reply {
        let op = match &self.op {
            Source::Own(op) => op.get(),
            Source::Shared(op) => op.get(),
        };
        // SAFETY: The reply is valid, and unchanged, until the operation is released.
        unsafe { sys::pushmesh_op_reply(op, self.index).as_ref() }.expect("a success has replies")
    }

    /// The server's rank.
    pub fn server(&self) -> usize {
        self.raw().server as usize
    }

    /// The reply's metadata.
    pub fn meta(&self) -> &[u8] {
        let raw = self.raw();
        // SAFETY: It lasts as long as the reply.
        unsafe { ffi::borrow_list(raw.meta.cast(), raw.meta_size) }
    }

    /// For each pull, how much of its first dimension was filled; see
    /// [`Call::allow_short`](crate::Call::allow_short).
    pub fn rows(&self) -> &[usize] {
        let raw = self.raw();
        // SAFETY: They last as long as the reply, and none is negative.
        unsafe { ffi::borrow_list(raw.rows.cast(), raw.pull_count) }
    }

    /// Where the time went, if [tracing](crate::Worker::set_tracing) was on.
    pub fn trace(&self) -> Option<Trace> {
        let raw = self.raw();
        (raw.traced != 0).then_some(Trace { timestamps: raw.trace })
    }

    /// How the bytes left or reached a GPU.
    pub fn paths(&self) -> Paths {
        Paths::from_raw(self.raw().paths)
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply")
            .field("server", &self.server())
            .field("rows", &self.rows())
            .finish_non_exhaustive()
    }
}

/// The replies of a [`push_pull_many`](crate::Worker::push_pull_many), in the order of its requests.
#[derive(Debug)]
pub struct Replies {
    /// Until the first reply is taken, so that ignoring them costs no allocation.
    own: Option<Succeeded>,
    shared: Option<Arc<Succeeded>>,
    left: std::ops::Range<u64>,
}

impl Outcome for Replies {
    type Seed = usize;

    fn new(op: Succeeded, count: usize) -> Self {
        Self { own: Some(op), shared: None, left: 0..count as u64 }
    }
}

impl Repeated for Replies {
    type Latest = Vec<Reply>;

    // A reply is read from its operation each time, so one list serves every start.
    fn renew<'a>(
        latest: &'a mut Option<Vec<Reply>>,
        op: Succeeded,
        count: &usize,
    ) -> &'a Vec<Reply> {
        latest.get_or_insert_with(|| Self::new(op, *count).collect())
    }
}

impl Iterator for Replies {
    type Item = Reply;

    fn next(&mut self) -> Option<Reply> {
        if let Some(op) = self.own.take() {
            self.shared = Some(Arc::new(op));
        }
        Some(Reply { index: self.left.next()?, op: Source::Shared(self.shared.clone()?) })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.left.size_hint()
    }
}

impl ExactSizeIterator for Replies {}

/// The times of one exchange. No two clocks need to agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trace {
    /// Nanoseconds. t0 to t3 are when the request was submitted, sent, received and dispatched, and
    /// t4 to t7 the same for the response. t2 to t5 are on the server's clock, and the rest on
    /// [`clock_ns`](crate::clock_ns).
    pub timestamps: [u64; 8],
}

impl Trace {
    fn between(&self, from: usize, to: usize) -> Duration {
        Duration::from_nanos(self.timestamps[to].saturating_sub(self.timestamps[from]))
    }

    /// From submission until the request's last byte was handed to the link.
    pub fn request_send(&self) -> Duration {
        self.between(0, 1)
    }

    /// From its arrival until the server's application took it.
    pub fn request_receive(&self) -> Duration {
        self.between(2, 3)
    }

    /// From then until the application responded.
    pub fn process(&self) -> Duration {
        self.between(3, 4)
    }

    /// From then until the response's last byte was handed to the link.
    pub fn response_send(&self) -> Duration {
        self.between(4, 5)
    }

    /// From its arrival until the operation ended.
    pub fn response_receive(&self) -> Duration {
        self.between(6, 7)
    }

    /// On the network, both ways.
    pub fn network(&self) -> Duration {
        self.between(1, 6).saturating_sub(self.between(2, 5))
    }

    /// From submission until the operation ended.
    pub fn total(&self) -> Duration {
        self.between(0, 7)
    }
}
