//! Collectives among workers, and send and receive between two.

mod group;
pub mod kinds;
mod results;

pub use group::Group;
use kinds::{AllToAll, Gather, Join, Recv, Reduce, Reducing, Regroup, Transfer, Transferring};
pub use results::{Gathered, Joined, LiveServers, Members, Received};

use crate::operands::Operands;
use crate::{AsTensor, AsTensorMut, Call, Result, Worker, sys};

/// How elements are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Reduction {
    /// Integers wrap.
    #[default]
    Sum = sys::PUSHMESH_REDUCE_SUM,
    /// Divides by the group's size. Integers are rounded down.
    Mean = sys::PUSHMESH_REDUCE_MEAN,
    /// NaN spreads.
    Min = sys::PUSHMESH_REDUCE_MIN,
    /// NaN spreads.
    Max = sys::PUSHMESH_REDUCE_MAX,
    /// Integers wrap.
    Product = sys::PUSHMESH_REDUCE_PRODUCT,
}

/// The way that an allreduce takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Schedule {
    /// Small tensors by recursive doubling; others in parts, which servers and workers add.
    #[default]
    Auto = sys::PUSHMESH_SCHEDULE_AUTO,
    /// Round a ring of the workers.
    Ring = sys::PUSHMESH_SCHEDULE_RING,
}

/// The dtype in which an allreduce of `f32` travels between hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Compression {
    /// Its own.
    #[default]
    None = sys::PUSHMESH_COMPRESS_NONE,
    /// float16.
    Float16 = sys::PUSHMESH_COMPRESS_FLOAT16,
    /// bfloat16.
    Bfloat16 = sys::PUSHMESH_COMPRESS_BFLOAT16,
}

fn read<'b>(tensor: &'b mut impl AsTensor, to: &mut Operands<'b>) -> Result<()> {
    to.input(tensor)
}

fn write<'b>(tensor: &'b mut impl AsTensorMut, to: &mut Operands<'b>) -> Result<()> {
    to.output(tensor)
}

fn read_and_write<'b>(
    (input, output): &'b mut (impl AsTensor, impl AsTensorMut),
    to: &mut Operands<'b>,
) -> Result<()> {
    to.input(input)?;
    to.output(output)
}

/// # Collectives
///
/// Every worker of the [group](Call::group), by default all, makes the same call. Calls with a
/// [name](Call::name) match by it, and others in order. Ranks are always the workers' own, and pieces
/// are in the group's order. A row is an index of the first dimension.
///
/// If members disagree, all get [`Mismatch`](crate::ErrorKind::Mismatch). A collective that fails,
/// times out or is dropped on one member fails on all, and the job stays usable.
impl Worker {
    /// Reduces `tensor` in place, by default to the sum. All members get the same bits.
    ///
    /// ```
    /// let job = pushmesh::LocalJob::open(2, 0)?;
    /// let other = job.workers[1].allreduce([10, 20]).start()?;
    /// let mut own = [1, 2];
    /// job.workers[0].allreduce(&mut own).run()?;
    /// assert_eq!((own, other.wait()?.buffers), ([11, 22], [11, 22]));
    /// # Ok::<(), pushmesh::Error>(())
    /// ```
    pub fn allreduce<T: AsTensorMut>(&self, tensor: T) -> Call<'_, Reduce<'_>, T> {
        Call::new(Reduce::new(self, Reducing::All), tensor, write)
    }

    /// As [`Self::allreduce`], and leaves `input` as it is.
    pub fn allreduce_into<I: AsTensor, O: AsTensorMut>(
        &self,
        input: I,
        output: O,
    ) -> Call<'_, Reduce<'_>, (I, O)> {
        Call::new(Reduce::new(self, Reducing::All), (input, output), read_and_write)
    }

    /// As [`Self::allreduce`], but only the tensor of `root` changes.
    pub fn reduce<T: AsTensorMut>(&self, tensor: T, root: usize) -> Call<'_, Reduce<'_>, T> {
        Call::new(Reduce::new(self, Reducing::To(root)), tensor, write)
    }

    /// As [`Self::allreduce_into`], but only the `output` of `root` is used.
    pub fn reduce_into<I: AsTensor, O: AsTensorMut>(
        &self,
        input: I,
        output: O,
        root: usize,
    ) -> Call<'_, Reduce<'_>, (I, O)> {
        Call::new(Reduce::new(self, Reducing::To(root)), (input, output), read_and_write)
    }

    /// Reduces `input`, and gives each member the next piece of the result, as large as its `output`.
    pub fn reduce_scatter<I: AsTensor, O: AsTensorMut>(
        &self,
        input: I,
        output: O,
    ) -> Call<'_, Reduce<'_>, (I, O)> {
        Call::new(Reduce::new(self, Reducing::Scatter), (input, output), read_and_write)
    }

    /// Copies the `tensor` of `root` into those of the others.
    pub fn broadcast<T: AsTensorMut>(&self, tensor: T, root: usize) -> Call<'_, Transfer<'_>, T> {
        Call::new(Transfer::new(self, Transferring::Broadcast, root), tensor, write)
    }

    /// Gives each member the next piece of the `input` of `root`, as large as its `output`. The
    /// others' `input` is ignored.
    pub fn scatter<I: AsTensor, O: AsTensorMut>(
        &self,
        input: I,
        output: O,
        root: usize,
    ) -> Call<'_, Transfer<'_>, (I, O)> {
        Call::new(Transfer::new(self, Transferring::Scatter, root), (input, output), read_and_write)
    }

    /// As [`Self::scatter`], for a member that is not the root.
    pub fn scatter_from<O: AsTensorMut>(
        &self,
        output: O,
        root: usize,
    ) -> Call<'_, Transfer<'_>, O> {
        Call::new(Transfer::new(self, Transferring::Scatter, root), output, write)
    }

    /// Joins the members' rows, whose numbers may differ, in a new tensor.
    pub fn allgather<I: AsTensor>(&self, input: I) -> Call<'_, Gather<'_>, I> {
        Call::new(Gather::new(self, None), input, read)
    }

    /// As [`Self::allgather`], into an `output` of exactly as many elements.
    pub fn allgather_into<I: AsTensor, O: AsTensorMut>(
        &self,
        input: I,
        output: O,
    ) -> Call<'_, Gather<'_>, (I, O)> {
        Call::new(Gather::new(self, None), (input, output), read_and_write)
    }

    /// As [`Self::allgather`], but only `root` gets the result.
    pub fn gather<I: AsTensor>(&self, input: I, root: usize) -> Call<'_, Gather<'_>, I> {
        Call::new(Gather::new(self, Some(root)), input, read)
    }

    /// As [`Self::allgather_into`], but only the `output` of `root` is used.
    pub fn gather_into<I: AsTensor, O: AsTensorMut>(
        &self,
        input: I,
        output: O,
        root: usize,
    ) -> Call<'_, Gather<'_>, (I, O)> {
        Call::new(Gather::new(self, Some(root)), (input, output), read_and_write)
    }

    /// Sends each member an equal share of the rows, or its [split](Call::splits), and joins what
    /// comes from all in a new tensor.
    pub fn alltoall<I: AsTensor>(&self, input: I) -> Call<'_, AllToAll<'_>, I> {
        Call::new(AllToAll::new(self), input, read)
    }

    /// As [`Self::alltoall`], into an `output` of exactly as many elements.
    pub fn alltoall_into<I: AsTensor, O: AsTensorMut>(
        &self,
        input: I,
        output: O,
    ) -> Call<'_, AllToAll<'_>, (I, O)> {
        Call::new(AllToAll::new(self), (input, output), read_and_write)
    }

    /// Says that this worker has run out of data, and ends when all members have. Meanwhile the
    /// others' allreduce, reduce, broadcast and group barriers go on without it.
    pub fn join(&self) -> Call<'_, Join<'_>, ()> {
        Call::bare(Join(self))
    }

    /// Agrees on a new membership: the workers that are left, and the newcomers that call this too.
    /// It ends when every member that lives has called it, and they make at least `min_workers`.
    /// Collectives with no group are then among the new members, who keep their ranks. This
    /// worker's pending collectives fail as if a peer were lost, and so do those that wait for it.
    pub fn regroup(&self, min_workers: usize) -> Call<'_, Regroup<'_>, ()> {
        Call::bare(Regroup { node: self, min_workers })
    }

    /// Sends `tensor` to another worker, and ends when a recv of the same [tag](Call::tag) has taken
    /// it. So of two workers that send to each other, at least one must not block.
    pub fn send<T: AsTensor>(&self, tensor: T, destination: usize) -> Call<'_, Transfer<'_>, T> {
        Call::new(Transfer::new(self, Transferring::Send, destination), tensor, read)
    }

    /// Fills `tensor` with what the worker `source` sends.
    pub fn recv<T: AsTensorMut>(&self, tensor: T, source: usize) -> Call<'_, Recv<'_>, T> {
        Call::new(Recv { node: self, source: Some(source) }, tensor, write)
    }

    /// As [`Self::recv`], from any worker.
    pub fn recv_any<T: AsTensorMut>(&self, tensor: T) -> Call<'_, Recv<'_>, T> {
        Call::new(Recv { node: self, source: None }, tensor, write)
    }
}
