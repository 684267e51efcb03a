use std::ptr;

use super::{Declaration, Stats, Table, Unopened};
use crate::call::{Kind, Submission};
use crate::ffi::{Handle, Text, check};
use crate::{Node, Result, sys};

/// See [`Worker::declare_table`](crate::Worker::declare_table).
#[derive(Debug)]
pub struct OpenTable<'a> {
    pub(super) node: &'a Node,
    pub(super) name: &'a str,
    pub(super) declaration: Option<&'a Declaration>,
}

impl Kind for OpenTable<'_> {
    type Output = Table;

    fn node(&self) -> &Node {
        self.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<Unopened> {
        let (worker, name) = (self.node.raw_worker(), Text::new(self.name, "the table's name")?);
        let declaration = self.declaration.map(Declaration::to_raw).transpose()?;
        let declaration = declaration.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: The worker is live, the rest lasts for the call, and it gives a handle.
        let handle = unsafe {
            Handle::create(|table, error| {
                sys::pushmesh_worker_open_table(
                    worker,
                    name.get(),
                    declaration,
                    table,
                    s.options,
                    s.op,
                    error,
                )
            })
        }?;
        Ok(Unopened(Table { handle, node: self.node.share() }))
    }
}

/// See [`Table::push`] and the methods after it.
#[derive(Debug)]
pub struct Access<'a> {
    table: &'a Table,
    which: Accessing,
    /// The inputs are the push's keys, the values and the pull's keys, as far as there are any.
    push_keys: bool,
    pull_keys: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Accessing {
    Push,
    Pull,
    PushPull,
    Assign,
    Leave,
}

impl<'a> Access<'a> {
    pub(super) fn new(
        table: &'a Table,
        which: Accessing,
        push_keys: bool,
        pull_keys: bool,
    ) -> Self {
        Self { table, which, push_keys, pull_keys }
    }
}

impl Kind for Access<'_> {
    type Output = ();

    fn node(&self) -> &Node {
        &self.table.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        let (table, options, op) = (self.table.handle.get(), s.options, s.op);
        let keys = if self.push_keys { s.input(0) } else { ptr::null() };
        let values = s.input(self.push_keys.into());
        let wanted = if self.pull_keys { s.input(s.inputs.len() - 1) } else { ptr::null() };
        let output = s.output();
        // SAFETY: The caller's promise.
        check(|error| unsafe {
            match self.which {
                Accessing::Push => {
                    sys::pushmesh_table_push(table, keys, values, options, op, error)
                }
                Accessing::Pull => {
                    sys::pushmesh_table_pull(table, wanted, output, options, op, error)
                }
                Accessing::PushPull => sys::pushmesh_table_push_pull(
                    table, keys, values, wanted, output, options, op, error,
                ),
                Accessing::Assign => {
                    sys::pushmesh_table_assign(table, keys, values, options, op, error)
                }
                Accessing::Leave => sys::pushmesh_table_leave(table, options, op, error),
            }
        })
    }
}

/// See [`Table::stats`].
#[derive(Debug)]
pub struct Query<'a>(pub(super) &'a Table);

impl Kind for Query<'_> {
    type Output = Stats;

    fn node(&self) -> &Node {
        &self.0.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        // SAFETY: The table is live, and so is all that `s` points to.
        check(|error| unsafe {
            sys::pushmesh_table_query(self.0.handle.get(), s.options, s.op, error)
        })
    }
}

/// See [`Worker::drop_table`](crate::Worker::drop_table).
#[derive(Debug)]
pub struct DropTable<'a> {
    pub(super) node: &'a Node,
    pub(super) name: &'a str,
}

impl Kind for DropTable<'_> {
    type Output = ();

    fn node(&self) -> &Node {
        self.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        let (worker, name) = (self.node.raw_worker(), Text::new(self.name, "the table's name")?);
        // SAFETY: The worker is live, and the rest lasts for the call.
        check(|error| unsafe {
            sys::pushmesh_worker_drop_table(worker, name.get(), s.options, s.op, error)
        })
    }
}

/// See [`Worker::save_tables`](crate::Worker::save_tables).
#[derive(Debug)]
pub struct Snapshot<'a> {
    pub(super) node: &'a Node,
    pub(super) name: &'a str,
    pub(super) restore: bool,
}

impl Kind for Snapshot<'_> {
    type Output = ();

    fn node(&self) -> &Node {
        self.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        let name = Text::new(self.name, "the snapshot's name")?;
        let call = match self.restore {
            true => sys::pushmesh_worker_restore_tables,
            false => sys::pushmesh_worker_save_tables,
        };
        // SAFETY: The worker is live, and the rest lasts for the call.
        check(|error| unsafe { call(self.node.raw_worker(), name.get(), s.options, s.op, error) })
    }
}
