use crate::call::{Grouped, Kind, MayBeShort, Submission};
use crate::ffi::{self, check};
use crate::op::Preparable;
use crate::operands::Operands;
use crate::{
    AsTensorMut, Call, Compression, Gathered, Joined, Members, Node, Received, Reduction, Result,
    Schedule, sys,
};

/// See [`Worker::allreduce`](crate::Worker::allreduce) and the other reductions.
#[derive(Debug)]
pub struct Reduce<'a> {
    node: &'a Node,
    which: Reducing,
    recipe: sys::pushmesh_reduce_options,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Reducing {
    All,
    To(usize),
    Scatter,
}

impl<'a> Reduce<'a> {
    pub(super) fn new(node: &'a Node, which: Reducing) -> Self {
        let size = size_of::<sys::pushmesh_reduce_options>() as u64;
        Self { node, which, recipe: sys::pushmesh_reduce_options { size, ..Default::default() } }
    }
}

impl Kind for Reduce<'_> {
    type Output = ();

    fn node(&self) -> &Node {
        self.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        let (worker, recipe) = (self.node.raw_worker(), &self.recipe);
        let (from, into) = s.pair();
        let root = if let Reducing::To(root) = self.which { ffi::rank(root)? } else { 0 };
        // SAFETY: The caller's promise. `from` is written only if it is the output.
        check(|error| unsafe {
            match self.which {
                Reducing::All => sys::pushmesh_worker_allreduce(
                    worker, from, into, recipe, s.options, s.op, error,
                ),
                Reducing::To(_) => sys::pushmesh_worker_reduce(
                    worker, from, into, root, recipe, s.options, s.op, error,
                ),
                Reducing::Scatter => sys::pushmesh_worker_reduce_scatter(
                    worker, from, into, recipe, s.options, s.op, error,
                ),
            }
        })
    }
}

impl<B> Call<'_, Reduce<'_>, B> {
    /// How elements are combined, if not by their sum.
    pub fn reduction(mut self, reduction: Reduction) -> Self {
        self.plan.kind.recipe.reduction = reduction as i32;
        self
    }

    /// Multiplies each floating input.
    pub fn prescale(mut self, factor: f64) -> Self {
        self.plan.kind.recipe.prescale = factor;
        self.plan.kind.recipe.flags |= sys::PUSHMESH_REDUCE_PRESCALE;
        self
    }

    /// Multiplies a floating result.
    pub fn postscale(mut self, factor: f64) -> Self {
        self.plan.kind.recipe.postscale = factor;
        self.plan.kind.recipe.flags |= sys::PUSHMESH_REDUCE_POSTSCALE;
        self
    }

    /// The way that an allreduce takes.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.plan.kind.recipe.schedule = schedule as i32;
        self
    }

    /// The dtype in which an allreduce of `f32` travels between hosts. Not with the ring.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.plan.kind.recipe.compression = compression as i32;
        self
    }
}

/// See [`Worker::broadcast`](crate::Worker::broadcast), [`scatter`](crate::Worker::scatter) and
/// [`send`](crate::Worker::send).
#[derive(Debug)]
pub struct Transfer<'a> {
    node: &'a Node,
    which: Transferring,
    /// The root, or the destination.
    peer: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Transferring {
    Broadcast,
    Scatter,
    Send,
}

impl<'a> Transfer<'a> {
    pub(super) fn new(node: &'a Node, which: Transferring, peer: usize) -> Self {
        Self { node, which, peer }
    }
}

impl Kind for Transfer<'_> {
    type Output = ();

    fn node(&self) -> &Node {
        self.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        let (worker, peer) = (self.node.raw_worker(), ffi::rank(self.peer)?);
        let (from, into) = (s.input(0), s.output());
        // SAFETY: The caller's promise.
        check(|error| unsafe {
            match self.which {
                Transferring::Broadcast => {
                    sys::pushmesh_worker_broadcast(worker, into, peer, s.options, s.op, error)
                }
                Transferring::Scatter => {
                    sys::pushmesh_worker_scatter(worker, from, into, peer, s.options, s.op, error)
                }
                Transferring::Send => {
                    sys::pushmesh_worker_send(worker, s.pair().0, peer, s.options, s.op, error)
                }
            }
        })
    }
}

/// See [`Worker::allgather`](crate::Worker::allgather) and [`gather`](crate::Worker::gather).
#[derive(Debug)]
pub struct Gather<'a> {
    node: &'a Node,
    root: Option<usize>,
}

impl<'a> Gather<'a> {
    pub(super) fn new(node: &'a Node, root: Option<usize>) -> Self {
        Self { node, root }
    }
}

impl Kind for Gather<'_> {
    type Output = Gathered;

    fn node(&self) -> &Node {
        self.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        let (worker, root) = (self.node.raw_worker(), self.root.map(ffi::rank).transpose()?);
        let (from, into) = s.pair();
        // SAFETY: The caller's promise.
        check(|error| unsafe {
            match root {
                Some(root) => {
                    sys::pushmesh_worker_gather(worker, from, into, root, s.options, s.op, error)
                }
                None => sys::pushmesh_worker_allgather(worker, from, into, s.options, s.op, error),
            }
        })
    }
}

/// See [`Worker::alltoall`](crate::Worker::alltoall).
#[derive(Debug)]
pub struct AllToAll<'a> {
    node: &'a Node,
    splits: &'a [usize],
}

impl<'a> AllToAll<'a> {
    pub(super) fn new(node: &'a Node) -> Self {
        Self { node, splits: &[] }
    }
}

impl Kind for AllToAll<'_> {
    type Output = Gathered;

    fn node(&self) -> &Node {
        self.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        let (worker, (from, into)) = (self.node.raw_worker(), s.pair());
        let (splits, count) = (self.splits.as_ptr().cast(), self.splits.len() as u64);
        // SAFETY: The caller's promise.
        check(|error| unsafe {
            sys::pushmesh_worker_alltoall(worker, from, into, splits, count, s.options, s.op, error)
        })
    }
}

impl<'a, B> Call<'a, AllToAll<'a>, B> {
    /// Sends member `i` the next `rows[i]` rows.
    pub fn splits(mut self, rows: &'a [usize]) -> Self {
        self.plan.kind.splits = rows;
        self
    }
}

/// See [`Worker::join`](crate::Worker::join).
#[derive(Debug)]
pub struct Join<'a>(pub(super) &'a Node);

impl Kind for Join<'_> {
    type Output = Joined;

    fn node(&self) -> &Node {
        self.0
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        // SAFETY: The worker is live, and so is all that `s` points to.
        check(|error| unsafe {
            sys::pushmesh_worker_join(self.0.raw_worker(), s.options, s.op, error)
        })
    }
}

/// See [`Worker::regroup`](crate::Worker::regroup).
#[derive(Debug)]
pub struct Regroup<'a> {
    pub(super) node: &'a Node,
    pub(super) min_workers: usize,
}

impl Kind for Regroup<'_> {
    type Output = Members;

    fn node(&self) -> &Node {
        self.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        let least = self.min_workers.try_into().unwrap_or(i32::MAX);
        // SAFETY: The worker is live, and so is all that `s` points to.
        check(|error| unsafe {
            sys::pushmesh_worker_regroup(self.node.raw_worker(), least, s.options, s.op, error)
        })
    }
}

/// See [`Worker::recv`](crate::Worker::recv).
#[derive(Debug)]
pub struct Recv<'a> {
    pub(super) node: &'a Node,
    pub(super) source: Option<usize>,
}

impl Kind for Recv<'_> {
    type Output = Received;

    fn node(&self) -> &Node {
        self.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        let source = self.source.map_or(Ok(sys::PUSHMESH_ANY_RANK), ffi::rank)?;
        // SAFETY: The caller's promise.
        check(|error| unsafe {
            sys::pushmesh_worker_recv(
                self.node.raw_worker(),
                s.output(),
                source,
                s.options,
                s.op,
                error,
            )
        })
    }
}

impl MayBeShort for Recv<'_> {}

impl Grouped for AllToAll<'_> {}
impl Grouped for Gather<'_> {}
impl Grouped for Join<'_> {}
impl Grouped for Recv<'_> {}
impl Grouped for Reduce<'_> {}
impl Grouped for Transfer<'_> {}

macro_rules! preparable {
    ($($kind:ident)*) => {$(
        impl<T: AsTensorMut> Preparable<T> for $kind<'_> {
            fn describe<'b>(tensor: &'b mut T, to: &mut Operands<'b>) -> Result<()> {
                to.output(tensor)
            }
        }

        impl<I: AsTensorMut, O: AsTensorMut> Preparable<(I, O)> for $kind<'_> {
            fn describe<'b>((input, output): &'b mut (I, O), to: &mut Operands<'b>) -> Result<()> {
                to.inputs.push(input.view_mut()?.0);
                to.output(output)
            }
        }
    )*};
}

preparable!(AllToAll Gather Recv Reduce Transfer);
