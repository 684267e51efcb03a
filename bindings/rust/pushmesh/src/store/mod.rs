//! The parameter store: named tables that live on the servers, which need no code for it.
//!
//! ```
//! use pushmesh::store::{Declaration, Update};
//!
//! let job = pushmesh::LocalJob::open(1, 2)?;
//! let mut declaration = Declaration::keyed(2, Update::Sgd);
//! declaration.learning_rate = 0.5;
//! let table = job.workers[0].declare_table("embedding", &declaration).run()?;
//!
//! table.push([7u64], [2.0f32, 4.0]).run()?;
//! let mut rows = pushmesh::Tensor::new([0.0f32; 4], [2, 2]);
//! table.pull([7u64, 8], &mut rows).run()?;
//! assert_eq!(rows.data, [-1.0, -2.0, 0.0, 0.0]);
//! # Ok::<(), pushmesh::Error>(())
//! ```

mod declaration;
mod field;
pub(crate) mod kinds;

pub use declaration::{Consistency, Declaration, Initializer, Update};
pub use field::Field;
use kinds::{Access, Accessing, DropTable, OpenTable, Query, Snapshot};

use crate::call::{Outcome, Succeeded};
use crate::ffi::{self, Handle, check};
use crate::operands::Operands;
use crate::{AsTensor, AsTensorMut, Call, Node, Result, Worker, sys};

/// # The store
impl Worker {
    /// Opens the table `name`, which is created unless it exists. It waits for no other worker, and
    /// fails with [`Mismatch`](crate::ErrorKind::Mismatch) if one declared it otherwise.
    pub fn declare_table<'a>(
        &'a self,
        name: &'a str,
        declaration: &'a Declaration,
    ) -> Call<'a, OpenTable<'a>, ()> {
        Call::bare(OpenTable { node: self, name, declaration: Some(declaration) })
    }

    /// Opens a table that exists, as it is.
    pub fn open_table<'a>(&'a self, name: &'a str) -> Call<'a, OpenTable<'a>, ()> {
        Call::bare(OpenTable { node: self, name, declaration: None })
    }

    /// Removes a table, lost or not, from the servers. One worker calls it. Every worker's handles
    /// of it stop working, and the name can be declared anew. It succeeds if there is no such table.
    pub fn drop_table<'a>(&'a self, name: &'a str) -> Call<'a, DropTable<'a>, ()> {
        Call::bare(DropTable { node: self, name })
    }

    /// Writes all tables, with their optimizers' state, to the folder `name` in the servers'
    /// `snapshot_dir`. One worker calls it. A snapshot of that name is replaced only at the end.
    /// It is refused while a table is lost, and if the job has no tables but that snapshot has some.
    pub fn save_tables<'a>(&'a self, name: &'a str) -> Call<'a, Snapshot<'a>, ()> {
        Call::bare(Snapshot { node: self, name, restore: false })
    }

    /// Restores a snapshot, which any number of servers may have written. One worker calls it,
    /// while the others wait at a barrier. Every handle then has the snapshot's learning rate, and
    /// whatever its declaration omitted.
    pub fn restore_tables<'a>(&'a self, name: &'a str) -> Call<'a, Snapshot<'a>, ()> {
        Call::bare(Snapshot { node: self, name, restore: true })
    }
}

/// Which rows a call means: a tensor of `i64`, `u64` or `i32` in any shape and order, and with
/// repeats, or for a dense table [`Whole`].
pub trait Keys {
    #[doc(hidden)]
    const GIVEN: bool;

    #[doc(hidden)]
    fn add_to<'b>(&'b self, to: &mut Operands<'b>) -> Result<()>;
}

/// Stands for the [`Keys`] of a dense table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Whole;

impl Keys for Whole {
    const GIVEN: bool = false;

    fn add_to<'b>(&'b self, _: &mut Operands<'b>) -> Result<()> {
        Ok(())
    }
}

impl<T: AsTensor> Keys for T {
    const GIVEN: bool = true;

    fn add_to<'b>(&'b self, to: &mut Operands<'b>) -> Result<()> {
        to.input(self)
    }
}

/// A worker's handle of a table. Its operations take effect in the order of submission.
///
/// Values have the table's dtype. For a keyed table they have one row for each key, and their last
/// dimension is the table's width, unless that is 1; [`Tensor`](crate::Tensor) gives a slice that
/// shape. Cancelling withdraws nothing that was sent.
#[derive(Debug)]
pub struct Table {
    handle: Handle<sys::pushmesh_table>,
    node: Node,
}

/// A table whose opening has not succeeded yet.
#[derive(Debug)]
pub struct Unopened(Table);

impl Outcome for Table {
    type Seed = Unopened;
    const READS_OP: bool = false;

    fn new(_: Succeeded, Unopened(table): Unopened) -> Self {
        table
    }
}

fn keys_and_values<'b>(
    (keys, values): &'b mut (impl Keys, impl AsTensor),
    to: &mut Operands<'b>,
) -> Result<()> {
    Keys::add_to(keys, to)?;
    to.input(values)
}

impl Table {
    /// How the table was declared. Numbers that its rule has no use for are zero. A restore may
    /// change all but the width, the dtype and whether it is dense.
    pub fn declaration(&self) -> Declaration {
        // SAFETY: It is valid until the handle is released.
        let raw = unsafe { sys::pushmesh_table_describe(self.handle.get()).as_ref() };
        Declaration::from_raw(raw.expect("the opening has succeeded"))
    }

    /// Updates rows by the table's rule, and ends when that step has been taken. A worker with
    /// nothing for a synchronous step pushes no keys.
    pub fn push<K: Keys, V: AsTensor>(&self, keys: K, values: V) -> Call<'_, Access<'_>, (K, V)> {
        let kind = Access::new(self, Accessing::Push, K::GIVEN, false);
        Call::new(kind, (keys, values), keys_and_values)
    }

    /// Reads rows. One that does not exist reads as its first values, and is not stored.
    pub fn pull<K: Keys, O: AsTensorMut>(
        &self,
        keys: K,
        output: O,
    ) -> Call<'_, Access<'_>, (K, O)> {
        let kind = Access::new(self, Accessing::Pull, false, K::GIVEN);
        Call::new(kind, (keys, output), |(keys, output), to| {
            K::add_to(keys, to)?;
            to.output(output)
        })
    }

    /// A push and then a pull, of the same keys or those of the next batch, in one trip.
    pub fn push_pull<K: Keys, V: AsTensor, L: Keys, O: AsTensorMut>(
        &self,
        push_keys: K,
        values: V,
        pull_keys: L,
        output: O,
    ) -> Call<'_, Access<'_>, (K, V, L, O)> {
        let kind = Access::new(self, Accessing::PushPull, K::GIVEN, L::GIVEN);
        Call::new(kind, (push_keys, values, pull_keys, output), |all, to| {
            K::add_to(&all.0, to)?;
            to.input(&all.1)?;
            L::add_to(&all.2, to)?;
            to.output(&mut all.3)
        })
    }

    /// Replaces rows whatever the table's rule: pretrained weights, say. It is no step, waits for no
    /// other worker, and leaves the optimizer's state alone.
    pub fn assign<K: Keys, V: AsTensor>(&self, keys: K, values: V) -> Call<'_, Access<'_>, (K, V)> {
        let kind = Access::new(self, Accessing::Assign, K::GIVEN, false);
        Call::new(kind, (keys, values), keys_and_values)
    }

    /// Says that this worker will push no more, so that the others go on without it.
    pub fn leave(&self) -> Call<'_, Access<'_>, ()> {
        Call::bare(Access::new(self, Accessing::Leave, false, false))
    }

    /// Asks the servers for the table's size and age.
    pub fn stats(&self) -> Call<'_, Query<'_>, ()> {
        Call::bare(Query(self))
    }

    /// The learning rate that pushes through this handle carry: the declared one, then the last that
    /// was set or restored. It is 0 for a table without an optimizer.
    pub fn learning_rate(&self) -> f64 {
        // SAFETY: The handle is live.
        unsafe { sys::pushmesh_table_learning_rate(self.handle.get()) }
    }

    /// Sets the learning rate that later pushes through this handle carry. It sends nothing.
    pub fn set_learning_rate(&self, rate: f64) -> Result<()> {
        // SAFETY: The handle is live.
        check(|error| unsafe {
            sys::pushmesh_table_set_learning_rate(self.handle.get(), rate, error)
        })
    }
}

/// A table's size and age.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Rows that were pushed or assigned; 0 for a dense table.
    pub rows: u64,
    /// The servers' memory for values, optimizer state and index.
    pub bytes: u64,
    /// Steps that every server has taken, restored ones included.
    pub step: u64,
    /// `rows`, by the rank of the server that they began on.
    pub server_rows: Vec<u64>,
    /// The fewest up-to-date copies that any row has at present.
    pub copies: usize,
}

impl Outcome for Stats {
    type Seed = ();

    fn new(op: Succeeded, (): ()) -> Self {
        // SAFETY: The answer, with its list, is valid until the operation is released.
        unsafe {
            let raw =
                sys::pushmesh_op_table_stats(op.get()).as_ref().expect("a query has an answer");
            let server_rows = ffi::borrow_list(raw.server_rows, raw.server_count).to_vec();
            Self {
                rows: raw.rows,
                bytes: raw.bytes,
                step: raw.step,
                server_rows,
                copies: raw.copies as usize,
            }
        }
    }
}
