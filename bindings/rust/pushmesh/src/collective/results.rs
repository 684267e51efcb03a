use std::fmt;

use crate::call::{Outcome, Succeeded};
use crate::{AsTensor, AsTensorMut, Element, Error, Result, View, ViewMut, ffi, sys};

fn result(op: &Succeeded) -> &sys::pushmesh_result {
    // SAFETY: It is valid, and unchanged, until the operation is released.
    unsafe { sys::pushmesh_op_result(op.get()).as_ref() }.expect("a collective has a result")
}

fn rows(op: &Succeeded) -> &[usize] {
    let result = result(op);
    // SAFETY: They last as long as the result, and none is negative.
    unsafe { ffi::borrow_list(result.rows.cast(), result.row_count) }
}

/// What a gather, allgather or alltoall gives. Where the library made the tensor, this is that
/// tensor, and can go into further calls.
pub struct Gathered(Succeeded);

impl Outcome for Gathered {
    type Seed = ();

    fn new(op: Succeeded, (): ()) -> Self {
        Self(op)
    }
}

impl Gathered {
    /// How many rows came from each member. It is empty off the root of a gather.
    pub fn rows(&self) -> &[usize] {
        rows(&self.0)
    }

    /// The new tensor. There is none if the call had an output, and off the root of a gather.
    pub fn tensor(&self) -> Option<View<'_>> {
        // SAFETY: It is contiguous, and lasts as long as the result.
        unsafe { result(&self.0).tensor.as_ref().map(|raw| View::from_library(raw)) }
    }

    /// The elements of the new tensor. It fails if there is none, or they are no `T`s on the host.
    pub fn slice<T: Element>(&self) -> Result<&[T]> {
        self.view()?.as_slice()
    }
}

impl AsTensor for Gathered {
    fn view(&self) -> Result<View<'_>> {
        self.tensor().ok_or_else(|| {
            Error::invalid("no tensor was made: the call had an output, or this is not its root")
        })
    }
}

impl AsTensorMut for Gathered {
    fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        // SAFETY: The operation has ended, so only `self` reaches the memory that it allocated.
        Self::view(self).map(|view| unsafe { ViewMut::new(view) })
    }
}

impl fmt::Debug for Gathered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gathered")
            .field("tensor", &self.tensor())
            .field("rows", &self.rows())
            .finish()
    }
}

/// What a recv gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The sender's rank.
    pub source: usize,
    /// How much of the tensor's first dimension was filled.
    pub rows: usize,
}

impl Outcome for Received {
    type Seed = ();

    fn new(op: Succeeded, (): ()) -> Self {
        Self { source: result(&op).rank as usize, rows: rows(&op)[0] }
    }
}

/// What a join gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Joined {
    /// The member that had called the most collectives, or the last in the group of several such.
    pub last: usize,
}

impl Outcome for Joined {
    type Seed = ();

    fn new(op: Succeeded, (): ()) -> Self {
        Self { last: result(&op).rank as usize }
    }
}

/// What a regroup gives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Members {
    /// In ascending order.
    pub ranks: Vec<usize>,
    /// A member of the longest standing, from which to broadcast state.
    pub senior: usize,
}

impl Outcome for Members {
    type Seed = ();

    fn new(op: Succeeded, (): ()) -> Self {
        Self { ranks: rows(&op).to_vec(), senior: result(&op).rank as usize }
    }
}

/// What [`watch_servers`](crate::Worker::watch_servers) gives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveServers {
    /// In ascending order.
    pub ranks: Vec<usize>,
}

impl Outcome for LiveServers {
    type Seed = ();

    fn new(op: Succeeded, (): ()) -> Self {
        Self { ranks: rows(&op).to_vec() }
    }
}
