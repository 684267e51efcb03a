use std::iter::FusedIterator;
use std::ops::Deref;
use std::task::Poll;
use std::time::Duration;
use std::{future, ptr};

use smallvec::{SmallVec, smallvec};

use crate::ffi::{self, Handle, check};
use crate::node::Owner;
use crate::{Config, Error, ErrorKind, Node, Queue, Request, Result, Role, Starting, sys};

/// A server: it answers workers' requests. Threads can share it.
///
/// While it is open it also adds for allreduce and holds its part of the store, with no code of the
/// application's. Dropping it [closes](Node::close) it. The methods of [`Node`] apply too.
#[derive(Debug)]
pub struct Server(Node);

impl Server {
    /// Joins the job that the environment describes, and returns when that has assembled.
    pub fn open() -> Result<Self> {
        Self::open_with(&Config::new())
    }

    /// As [`Self::open`], with options that go before the environment's.
    pub fn open_with(config: &Config) -> Result<Self> {
        let config = config.to_raw()?;
        // SAFETY: The config is live, and the call gives a handle.
        unsafe { Handle::create(|raw, error| sys::pushmesh_server_open(config.get(), raw, error)) }
            .map(Self::new)
    }

    /// As [`Self::open_with`], but returns at once. So one thread can start several nodes of a job.
    pub fn start(config: &Config) -> Result<Starting<Self>> {
        let config = config.to_raw()?;
        // SAFETY: The config is live, and the call gives a handle.
        unsafe { Handle::create(|raw, error| sys::pushmesh_server_start(config.get(), raw, error)) }
            .map(|handle| Starting(Self::new(handle)))
    }

    fn new(handle: Handle<sys::pushmesh_server>) -> Self {
        Self(Node::new(Owner::Server(handle)))
    }

    /// Waits for the next request: highest priority first, and then in each worker's order.
    ///
    /// It fails with [`Finished`](ErrorKind::Finished) when every worker has left or the server has
    /// [drained](Self::drain), and with a `PeerLost` that names the scheduler if the job has given
    /// this server up. Three more errors come once each and leave the server usable:
    /// [`PeerLost`](ErrorKind::PeerLost) for a worker that went without closing,
    /// [`Mismatch`](ErrorKind::Mismatch) for a push that did not fit its registered buffer, and
    /// [`OutOfMemory`](ErrorKind::OutOfMemory) at the option `memory_limit`.
    #[inline]
    pub fn receive(&self) -> Result<Request> {
        self.select().receive()
    }

    /// Waits until every worker that is still in the job has a request ready, and takes one from
    /// each, in rank order. It fails as [`Self::receive`] does, and then takes nothing.
    pub fn get_batch(&self) -> Result<Vec<Request>> {
        self.select().get_batch()
    }

    /// As [`Self::receive`], for a task on any executor. Dropping the future loses nothing.
    ///
    /// ```
    /// async fn serve(server: &pushmesh::Server) -> pushmesh::Result<()> {
    ///     loop {
    ///         match server.receive_async().await {
    ///             Err(error) if error.kind() == pushmesh::ErrorKind::Finished => return Ok(()),
    ///             request => request?.echo().await?,
    ///         };
    ///     }
    /// }
    /// ```
    pub async fn receive_async(&self) -> Result<Request> {
        self.select().receive_async().await
    }

    /// As [`Self::get_batch`], for a task on any executor. Dropping the future loses nothing.
    pub async fn get_batch_async(&self) -> Result<Vec<Request>> {
        self.select().get_batch_async().await
    }

    /// Receives by tag, with a time-out, or from fewer workers.
    ///
    /// ```
    /// # let job = pushmesh::LocalJob::open(1, 1)?;
    /// # let server = &job.servers[0];
    /// use std::time::Duration;
    ///
    /// let layer = server.select().tag(3).min_workers(1).timeout(Duration::from_millis(1));
    /// assert_eq!(layer.get_batch().unwrap_err().kind(), pushmesh::ErrorKind::Timeout);
    /// # Ok::<(), pushmesh::Error>(())
    /// ```
    #[inline]
    pub fn select(&self) -> Selection<'_> {
        Selection { node: self, filter: Filter::default() }
    }

    /// The requests, until no more will come. `for request in &server` does the same.
    pub fn iter(&self) -> Requests<'_> {
        self.select().into_iter()
    }

    /// Begins to leave the job without failing any request. It does not block.
    ///
    /// Workers take the server off their [live servers](crate::Worker::server_ranks) at once, and
    /// may still send to it for the option `drain_grace`. When all their requests have been
    /// answered, receiving gives [`Finished`](ErrorKind::Finished); drop the server then. It fails
    /// with [`InvalidArgument`](ErrorKind::InvalidArgument) if it holds the only copy of a table.
    pub fn drain(&self) -> Result<()> {
        // SAFETY: The server is live.
        check(|error| unsafe { sys::pushmesh_server_drain(self.raw_server(), error) })
    }

    /// How long sums have had some workers' parts here, and waited for the rest.
    pub fn straggler_time(&self) -> Duration {
        // SAFETY: The server is live.
        Duration::from_nanos(unsafe { sys::pushmesh_server_straggler_ns(self.raw_server()) })
    }

    /// How long the server has spent adding, for allreduce and for tables.
    ///
    /// ```
    /// # let job = pushmesh::LocalJob::open(1, 1)?;
    /// # let server = &job.servers[0];
    /// let before = (server.straggler_time(), server.summation_time());
    /// assert!(before.0.is_zero() && before.1.is_zero());
    /// # Ok::<(), pushmesh::Error>(())
    /// ```
    pub fn summation_time(&self) -> Duration {
        // SAFETY: The server is live.
        Duration::from_nanos(unsafe { sys::pushmesh_server_summation_ns(self.raw_server()) })
    }
}

impl Deref for Server {
    type Target = Node;

    #[inline]
    fn deref(&self) -> &Node {
        &self.0
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.close();
    }
}

/// Which requests a [`Server`] takes, and how long it waits for them. The others stay queued.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Selection<'a> {
    node: &'a Node,
    filter: Filter<'a>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Filter<'a> {
    tag: Option<u64>,
    min_workers: Option<usize>,
    timeout: Option<Duration>,
    wake: Option<&'a Queue>,
}

impl Filter<'_> {
    #[inline]
    fn to_raw(self) -> Result<sys::pushmesh_receive_options> {
        let min_workers = match self.min_workers {
            None => 0,
            Some(count) => {
                i32::try_from(count).ok().filter(|&count| count > 0).ok_or_else(|| {
                    Error::invalid(format!("min_workers is {count}; it goes from 1 to all workers"))
                })?
            }
        };
        Ok(sys::pushmesh_receive_options {
            size: size_of::<sys::pushmesh_receive_options>() as u64,
            tag: self.tag.unwrap_or(0),
            match_tag: self.tag.is_some().into(),
            min_workers,
            wake: self.wake.map_or(ptr::null_mut(), Queue::raw),
        })
    }
}

impl<'a> Selection<'a> {
    /// Only requests with this [tag](crate::Call::tag).
    pub fn tag(mut self, tag: u64) -> Self {
        self.filter.tag = Some(tag);
        self
    }

    /// For a batch, how many workers suffice, so that an idle one stalls nobody.
    pub fn min_workers(mut self, count: usize) -> Self {
        self.filter.min_workers = Some(count);
        self
    }

    /// Each wait fails with [`Timeout`](ErrorKind::Timeout) after this long. Zero does not wait.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.filter.timeout = Some(timeout);
        self
    }

    /// For an event loop: after a time-out, `queue` is [woken](Queue::wake) once, when another call
    /// might succeed.
    pub fn wake(mut self, queue: &'a Queue) -> Self {
        self.filter.wake = Some(queue);
        self
    }

    /// As [`Server::receive_async`]. It refuses a time-out, which is for the executor's timer.
    pub async fn receive_async(self) -> Result<Request> {
        self.until_ready(|selection| selection.receive()).await
    }

    /// As [`Server::get_batch_async`]. It refuses a time-out, which is for the executor's timer.
    pub async fn get_batch_async(self) -> Result<Vec<Request>> {
        self.until_ready(|selection| selection.get_batch()).await
    }

    async fn until_ready<T>(self, take: fn(Self) -> Result<T>) -> Result<T> {
        if self.filter.timeout.is_some() || self.filter.wake.is_some() {
            return Err(Error::invalid(
                "a future takes no `timeout` or `wake`: use a timer around it",
            ));
        }
        let reactor = self.node.reactor()?;
        future::poll_fn(|context| {
            let turn = reactor.turn();
            match take(self.timeout(Duration::ZERO).wake(reactor.queue())) {
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    reactor.listen(turn, context.waker());
                    Poll::Pending
                }
                taken => Poll::Ready(taken),
            }
        })
        .await
    }

    /// As [`Server::receive`].
    #[inline]
    pub fn receive(&self) -> Result<Request> {
        let (options, timeout) = (self.filter.to_raw()?, ffi::seconds(self.filter.timeout));
        // SAFETY: The server is live, and the call gives a handle.
        let handle = unsafe {
            Handle::create(|raw, error| {
                sys::pushmesh_server_receive(self.node.raw_server(), &options, timeout, raw, error)
            })
        }?;
        Ok(Request::new(handle, self.node))
    }

    /// Answers `request`, and takes the next.
    ///
    /// # Safety
    /// `tensors` and their memory are valid for the call, or belong to `request`.
    #[inline]
    pub(crate) unsafe fn receive_after(
        &self,
        request: Handle<sys::pushmesh_request>,
        tensors: *const [sys::pushmesh_tensor],
        meta: &[u8],
    ) -> Result<Request> {
        let (options, timeout) = (self.filter.to_raw()?, ffi::seconds(self.filter.timeout));
        let mut raw = request.into_raw();
        // SAFETY: The caller's promise. Without `op`, the answer has ended when the call returns.
        let status = check(|error| unsafe {
            sys::pushmesh_server_respond_and_receive(
                self.node.raw_server(),
                &raw mut raw,
                tensors.cast(),
                tensors.len() as u64,
                meta.as_ptr().cast(),
                meta.len() as u64,
                &options,
                timeout,
                ptr::null_mut(),
                error,
            )
        });
        // SAFETY: It is ours, if any: the next request, or the old one if its answer was refused.
        let handle = unsafe { Handle::new(raw) };
        status.map(|()| Request::new(handle.expect("a success gives a request"), self.node))
    }

    /// As [`Server::get_batch`].
    pub fn get_batch(&self) -> Result<Vec<Request>> {
        let mut batch = Vec::new();
        self.get_batch_into(&mut batch).map(|()| batch)
    }

    /// As [`Self::get_batch`], but appends to a list, whose memory can serve again.
    pub fn get_batch_into(&self, batch: &mut Vec<Request>) -> Result<()> {
        let (options, timeout) = (self.filter.to_raw()?, ffi::seconds(self.filter.timeout));
        let mut taken: SmallVec<[_; 64]> = smallvec![ptr::null_mut(); self.node.num_workers()];
        let (capacity, mut count) = (taken.len() as u64, 0);
        let (server, room) = (self.node.raw_server(), taken.as_mut_ptr());
        // SAFETY: The server is live, and `room` has that capacity.
        check(|error| unsafe {
            sys::pushmesh_server_get_batch(
                server, &options, timeout, room, capacity, &mut count, error,
            )
        })?;
        // SAFETY: That many are ours now.
        let handles = taken[..count as usize].iter().filter_map(|&raw| unsafe { Handle::new(raw) });
        batch.extend(handles.map(|handle| Request::new(handle, self.node)));
        Ok(())
    }
}

/// The requests of a [`Server`]. It ends when no more will come, or after it has reported that
/// the server is closed. It can go on after the errors that leave the server usable.
#[derive(Debug)]
pub struct Requests<'a>(Option<Selection<'a>>);

impl Iterator for Requests<'_> {
    type Item = Result<Request>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let received = self.0?.receive();
        let kind = received.as_ref().err().map(Error::kind);
        let peer = received.as_ref().err().and_then(Error::peer);
        if matches!(
            kind,
            Some(ErrorKind::Finished | ErrorKind::Closed | ErrorKind::InvalidArgument)
        ) || peer.is_some_and(|peer| peer.role == Role::Scheduler)
        {
            self.0 = None;
        }
        (kind != Some(ErrorKind::Finished)).then_some(received)
    }
}

impl FusedIterator for Requests<'_> {}

impl<'a> From<&'a Server> for Selection<'a> {
    #[inline]
    fn from(server: &'a Server) -> Self {
        server.select()
    }
}

impl<'a> IntoIterator for Selection<'a> {
    type Item = Result<Request>;
    type IntoIter = Requests<'a>;

    fn into_iter(self) -> Requests<'a> {
        Requests(Some(self))
    }
}

impl<'a> IntoIterator for &'a Server {
    type Item = Result<Request>;
    type IntoIter = Requests<'a>;

    fn into_iter(self) -> Requests<'a> {
        self.iter()
    }
}
