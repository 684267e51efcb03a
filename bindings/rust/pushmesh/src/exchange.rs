//! A worker's side of an exchange.

use std::ptr;

use smallvec::SmallVec;

use crate::call::{Kind, MayBeShort, Submission};
use crate::ffi::{self, check};
use crate::op::Preparable;
use crate::operands::{Operands, forward};
use crate::{Call, Error, Node, Replies, Reply, Result, TensorList, TensorListMut, Worker, sys};

/// One request to one server, for [`Worker::push_pull_many`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exchange<P, Q> {
    /// The server's rank.
    pub server: usize,
    /// The tensors to send.
    pub push: P,
    /// The tensors that the reply fills, by position.
    pub pull: Q,
    /// One key for each push, or none for 0, 1, 2 and so on.
    pub push_keys: Vec<u64>,
    /// One key for each pull, or none for 0, 1, 2 and so on.
    pub pull_keys: Vec<u64>,
    /// Up to 16 MiB for the server's application.
    pub meta: Vec<u8>,
}

impl<P: TensorList, Q: TensorListMut> Exchange<P, Q> {
    /// A request without keys or metadata.
    pub fn new(server: usize, push: P, pull: Q) -> Self {
        Self { server, push, pull, push_keys: Vec::new(), pull_keys: Vec::new(), meta: Vec::new() }
    }
}

impl Worker {
    /// Sends `push` to a server, by default 0, and fills `pull` with its answer.
    ///
    /// ```
    /// # let job = pushmesh::LocalJob::open(1, 1)?;
    /// # let (worker, server) = (&job.workers[0], &job.servers[0]);
    /// # std::thread::scope(|threads| {
    /// # threads.spawn(|| server.receive().unwrap().echo().meta(b"ok").run().unwrap());
    /// let (tokens, weights) = ([7i64, 8], [0.5f32; 3]);
    /// let (mut a, mut b) = ([0i64; 2], [0.0f32; 3]);
    /// let reply = worker.push_pull((&tokens, &weights), (&mut a, &mut b)).meta(b"layer 3").run()?;
    /// assert_eq!((a, b, reply.meta()), (tokens, weights, &b"ok"[..]));
    /// # Ok::<(), pushmesh::Error>(())
    /// # })?;
    /// # Ok::<(), pushmesh::Error>(())
    /// ```
    #[inline]
    pub fn push_pull<P: TensorList, Q: TensorListMut>(
        &self,
        push: P,
        pull: Q,
    ) -> Call<'_, PushPull<'_>, (P, Q)> {
        Call::new(PushPull { node: self, route: Route::default() }, (push, pull), |both, to| {
            both.0.add_inputs(to)?;
            both.1.add_outputs(to)
        })
    }

    /// Sends several requests as one operation, which ends when all have
    /// been answered. Pushes can be shared between them, by reference or in an `Arc`.
    pub fn push_pull_many<L: ExchangeList>(&self, exchanges: L) -> Call<'_, PushPullMany<'_>, L> {
        Call::new(PushPullMany(self), exchanges, L::add_to)
    }
}

/// What a request has besides its tensors.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Route<'a> {
    server: usize,
    push_keys: &'a [u64],
    pull_keys: &'a [u64],
    meta: &'a [u8],
    /// Where its tensors end, in the lists of all requests.
    pub ends: (usize, usize),
}

impl Route<'_> {
    #[inline]
    fn to_raw(
        self,
        push: &[sys::pushmesh_tensor],
        pull: &[sys::pushmesh_tensor],
    ) -> Result<sys::pushmesh_exchange> {
        let keys = |keys: &[u64], count, what| match keys.len() {
            0 => Ok(ptr::null()),
            given if given == count => Ok(keys.as_ptr()),
            given => Err(Error::invalid(format!("{given} {what} keys for {count} tensors"))),
        };
        Ok(sys::pushmesh_exchange {
            server: ffi::rank(self.server)?,
            reserved: 0,
            push: push.as_ptr(),
            push_keys: keys(self.push_keys, push.len(), "push")?,
            push_count: push.len() as u64,
            pull: pull.as_ptr(),
            pull_keys: keys(self.pull_keys, pull.len(), "pull")?,
            pull_count: pull.len() as u64,
            meta: self.meta.as_ptr().cast(),
            meta_size: self.meta.len() as u64,
        })
    }
}

/// # Safety
/// As [`Kind::submit`], for the tensors of `exchanges`.
#[inline]
unsafe fn send(
    node: &Node,
    exchanges: &[sys::pushmesh_exchange],
    s: &Submission<'_>,
) -> Result<()> {
    let (first, count) = (exchanges.as_ptr(), exchanges.len() as u64);
    // SAFETY: The worker is live, and the rest is the caller's promise.
    check(|error| unsafe {
        sys::pushmesh_worker_push_pull(node.raw_worker(), first, count, s.options, s.op, error)
    })
}

/// See [`Worker::push_pull`].
#[derive(Debug)]
pub struct PushPull<'a> {
    node: &'a Node,
    route: Route<'a>,
}

impl Kind for PushPull<'_> {
    type Output = Reply;

    fn node(&self) -> &Node {
        self.node
    }

    #[inline]
    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        // SAFETY: The caller's promise.
        unsafe { send(self.node, &[self.route.to_raw(s.inputs, s.outputs)?], s) }
    }
}

impl<'a, B> Call<'a, PushPull<'a>, B> {
    /// The server's rank.
    pub fn server(mut self, rank: usize) -> Self {
        self.plan.kind.route.server = rank;
        self
    }

    /// Up to 16 MiB for the server's application.
    pub fn meta(mut self, meta: &'a [u8]) -> Self {
        self.plan.kind.route.meta = meta;
        self
    }

    /// Labels the pushes for the server, in place of 0, 1, 2 and so on.
    pub fn push_keys(mut self, keys: &'a [u64]) -> Self {
        self.plan.kind.route.push_keys = keys;
        self
    }

    /// Labels the pulls for the server, in place of 0, 1, 2 and so on.
    pub fn pull_keys(mut self, keys: &'a [u64]) -> Self {
        self.plan.kind.route.pull_keys = keys;
        self
    }
}

/// See [`Worker::push_pull_many`].
#[derive(Debug)]
pub struct PushPullMany<'a>(&'a Node);

impl Kind for PushPullMany<'_> {
    type Output = Replies;

    fn node(&self) -> &Node {
        self.0
    }

    unsafe fn submit(&self, s: &Submission<'_>) -> Result<usize> {
        let mut exchanges = SmallVec::<[_; 4]>::new();
        let mut starts = (0, 0);
        for route in s.routes {
            let push = &s.inputs[starts.0..route.ends.0];
            exchanges.push(route.to_raw(push, &s.outputs[starts.1..route.ends.1])?);
            starts = route.ends;
        }
        // SAFETY: The caller's promise.
        unsafe { send(self.0, &exchanges, s) }.map(|()| exchanges.len())
    }
}

impl MayBeShort for PushPull<'_> {}
impl MayBeShort for PushPullMany<'_> {}

/// Requests: an array, slice or `Vec` of [`Exchange`]s.
pub trait ExchangeList {
    #[doc(hidden)]
    fn add_to<'b>(&'b mut self, to: &mut Operands<'b>) -> Result<()>;
}

fn add_exchanges<'b, P, Q: TensorListMut>(
    exchanges: &'b mut [Exchange<P, Q>],
    to: &mut Operands<'b>,
    add_pushes: impl Fn(&mut Operands<'b>, &'b mut P) -> Result<()>,
) -> Result<()> {
    for Exchange { server, push, pull, push_keys, pull_keys, meta } in exchanges {
        add_pushes(to, push)?;
        pull.add_outputs(to)?;
        let ends = (to.inputs.len(), to.outputs.len());
        to.routes.push(Route { server: *server, push_keys, pull_keys, meta, ends });
    }
    Ok(())
}

impl<P: TensorList, Q: TensorListMut> ExchangeList for [Exchange<P, Q>] {
    fn add_to<'b>(&'b mut self, to: &mut Operands<'b>) -> Result<()> {
        add_exchanges(self, to, |to, push| P::add_inputs(push, to))
    }
}

forward! { ExchangeList (mut add_to):
    [P: TensorList, Q: TensorListMut, const N: usize] [Exchange<P, Q>; N] => [Exchange<P, Q>],
    [P: TensorList, Q: TensorListMut] Vec<Exchange<P, Q>> => [Exchange<P, Q>],
    [L: ExchangeList + ?Sized] &mut L => L,
}

impl<P: TensorListMut, Q: TensorListMut> Preparable<(P, Q)> for PushPull<'_> {
    fn describe<'b>((push, pull): &'b mut (P, Q), to: &mut Operands<'b>) -> Result<()> {
        to.writable_inputs(push)?;
        pull.add_outputs(to)
    }
}

impl<P: TensorListMut, Q: TensorListMut> Preparable<Vec<Exchange<P, Q>>> for PushPullMany<'_> {
    fn describe<'b>(all: &'b mut Vec<Exchange<P, Q>>, to: &mut Operands<'b>) -> Result<()> {
        add_exchanges(all, to, Operands::writable_inputs)
    }
}

impl<P: TensorListMut, Q: TensorListMut, const N: usize> Preparable<[Exchange<P, Q>; N]>
    for PushPullMany<'_>
{
    fn describe<'b>(all: &'b mut [Exchange<P, Q>; N], to: &mut Operands<'b>) -> Result<()> {
        add_exchanges(all, to, Operands::writable_inputs)
    }
}
