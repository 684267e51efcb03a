use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use crate::call::{Grouped, Kind, Submission};
use crate::ffi::{self, Handle, check};
use crate::reactor::Reactor;
use crate::{Call, Result, sys};

/// What a node does in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Role {
    /// A [`Worker`](crate::Worker).
    Worker = sys::PUSHMESH_ROLE_WORKER,
    /// A [`Server`](crate::Server).
    Server = sys::PUSHMESH_ROLE_SERVER,
    /// The [`Scheduler`](crate::Scheduler).
    Scheduler = sys::PUSHMESH_ROLE_SCHEDULER,
    /// An [`Endpoint`](crate::Endpoint), which is in no job.
    Endpoint = sys::PUSHMESH_ROLE_ENDPOINT,
}

impl Role {
    pub(crate) fn from_raw(raw: sys::pushmesh_role) -> Option<Self> {
        [Self::Worker, Self::Server, Self::Scheduler, Self::Endpoint]
            .into_iter()
            .find(|role| *role as i32 == raw)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: The name is static.
        f.pad(unsafe { ffi::borrow_text(sys::pushmesh_role_name(*self as i32)) }.unwrap_or(""))
    }
}

/// The node that an [`Error`](crate::Error) concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    /// What it does.
    pub role: Role,
    /// Its rank within that role, if it has one.
    pub rank: Option<usize>,
}

/// Who takes part in a [barrier](Node::barrier).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Among {
    /// The workers, or with [`Call::group`] some of them.
    Workers = sys::PUSHMESH_SCOPE_WORKERS,
    /// The servers.
    Servers = sys::PUSHMESH_SCOPE_SERVERS,
    /// Both.
    All = sys::PUSHMESH_SCOPE_ALL,
}

/// What workers and servers have in common. Both dereference to it.
pub struct Node(Arc<Shared>);

/// Operations, requests and tables keep this alive. It is the worker or server that closes it.
struct Shared {
    owner: Owner,
    reactor: OnceLock<Reactor>,
    /// Registered buffers that the library would not give back. They are dropped after `owner`.
    stranded: Mutex<Vec<Box<dyn Send>>>,
}

pub(crate) enum Owner {
    Worker(Handle<sys::pushmesh_worker>),
    Server(Handle<sys::pushmesh_server>),
    Endpoint(Handle<sys::pushmesh_endpoint>),
}

impl Node {
    pub(crate) fn new(owner: Owner) -> Self {
        Self(Arc::new(Shared { owner, reactor: OnceLock::new(), stranded: Mutex::default() }))
    }

    #[inline]
    pub(crate) fn share(&self) -> Self {
        Self(Arc::clone(&self.0))
    }

    pub(crate) fn raw(&self) -> *mut sys::pushmesh_node {
        // SAFETY: The handle is live.
        unsafe {
            match &self.0.owner {
                Owner::Worker(worker) => sys::pushmesh_worker_node(worker.get()),
                Owner::Server(server) => sys::pushmesh_server_node(server.get()),
                Owner::Endpoint(endpoint) => sys::pushmesh_endpoint_node(endpoint.get()),
            }
        }
    }

    /// Null for a server, which the library would refuse.
    #[inline]
    pub(crate) fn raw_worker(&self) -> *mut sys::pushmesh_worker {
        if let Owner::Worker(worker) = &self.0.owner { worker.get() } else { std::ptr::null_mut() }
    }

    /// Null for a worker, which the library would refuse.
    #[inline]
    pub(crate) fn raw_server(&self) -> *mut sys::pushmesh_server {
        if let Owner::Server(server) = &self.0.owner { server.get() } else { std::ptr::null_mut() }
    }

    /// Null for a worker or a server, which the library would refuse.
    pub(crate) fn raw_endpoint(&self) -> *mut sys::pushmesh_endpoint {
        if let Owner::Endpoint(it) = &self.0.owner { it.get() } else { std::ptr::null_mut() }
    }

    pub(crate) fn reactor(&self) -> Result<&Reactor> {
        if let Some(reactor) = self.0.reactor.get() {
            return Ok(reactor);
        }
        let fresh = Reactor::new(self.queue()?);
        Ok(self.0.reactor.get_or_init(|| fresh))
    }

    /// Keeps `memory` until the node is closed, and none of its requests and operations is left.
    pub(crate) fn strand(&self, memory: Box<dyn Send>) {
        ffi::lock(&self.0.stranded).push(memory);
    }

    /// Whether it is a worker or a server.
    pub fn role(&self) -> Role {
        // SAFETY: The node is live.
        Role::from_raw(unsafe { sys::pushmesh_node_role(self.raw()) }).expect("a node has a role")
    }

    /// Its rank among the nodes of its role in its team.
    pub fn rank(&self) -> usize {
        // SAFETY: The node is live. It is also ready, or its user would not have it.
        unsafe { sys::pushmesh_node_rank(self.raw()) as usize }
    }

    /// The number of workers in its team.
    pub fn num_workers(&self) -> usize {
        // SAFETY: As in `rank`.
        unsafe { sys::pushmesh_node_num_workers(self.raw()) as usize }
    }

    /// The number of servers' ranks in its team, vacant ones included.
    pub fn num_servers(&self) -> usize {
        // SAFETY: As in `rank`.
        unsafe { sys::pushmesh_node_num_servers(self.raw()) as usize }
    }

    /// The transport to a peer, such as `"shm"`, `"rdma"` or `"tcp"`. There is none if the peer
    /// has gone, or the two are not linked yet.
    pub fn transport(&self, role: Role, rank: usize) -> Option<&'static str> {
        let rank = rank.try_into().ok()?;
        // SAFETY: The node is live, and the name is static.
        unsafe { ffi::borrow_text(sys::pushmesh_node_transport(self.raw(), role as i32, rank)) }
    }

    /// A barrier, which ends when all nodes `among` which the caller is have entered one. One that is
    /// cancelled or times out is withdrawn.
    pub fn barrier(&self, among: Among) -> Call<'_, Barrier<'_>, ()> {
        Call::bare(Barrier { node: self, among })
    }

    /// Leaves the job, as dropping the worker or server does. Pending operations and waits on other
    /// threads end with [`Closed`](crate::ErrorKind::Closed), and so do later calls.
    pub fn close(&self) {
        // SAFETY: The handle is live.
        unsafe {
            match &self.0.owner {
                Owner::Worker(worker) => sys::pushmesh_worker_close(worker.get()),
                Owner::Server(server) => sys::pushmesh_server_close(server.get()),
                Owner::Endpoint(endpoint) => sys::pushmesh_endpoint_close(endpoint.get()),
            }
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.role() {
            Role::Endpoint => write!(f, "{}", Role::Endpoint),
            role => write!(f, "{role} {}", self.rank()),
        }
    }
}

/// A worker or server on its way into its job. Dropping it gives up.
#[must_use = "dropping it stops the node"]
pub struct Starting<N>(pub(crate) N);

impl<N: Deref<Target = Node>> Starting<N> {
    /// Waits until the job has assembled, which the option `join_timeout` limits.
    pub fn wait(self) -> Result<N> {
        self.wait_timeout(Duration::MAX).map(|()| self.0)
    }

    /// Returns `Ok` once [`Self::wait`] would at once. After a
    /// [`Timeout`](crate::ErrorKind::Timeout) it can be called again; other errors are final.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        // SAFETY: The node is live.
        check(|error| unsafe {
            sys::pushmesh_node_wait_ready(self.0.raw(), timeout.as_secs_f64(), error)
        })
    }
}

impl<N: Deref<Target = Node>> fmt::Debug for Starting<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Starting").field(&self.0.role()).finish()
    }
}

/// See [`Node::barrier`].
#[derive(Debug)]
pub struct Barrier<'a> {
    node: &'a Node,
    among: Among,
}

impl Grouped for Barrier<'_> {}

impl Kind for Barrier<'_> {
    type Output = ();

    fn node(&self) -> &Node {
        self.node
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        // SAFETY: The node is live, and so is all that `s` points to.
        check(|error| unsafe {
            sys::pushmesh_node_barrier(self.node.raw(), self.among as i32, s.options, s.op, error)
        })
    }
}
