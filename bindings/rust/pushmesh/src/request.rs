use std::fmt;

use crate::call::{Described, Kind, Submission, describe_all};
use crate::ffi::{self, Handle, Text, check};
use crate::operands::Operands;
use crate::{Call, Dtype, Element, Error, Node, Result, Selection, TensorList, View, ViewMut, sys};

/// A worker's request. It can be kept, and answered later on any thread.
///
/// Answering consumes it. If it is dropped instead, in a panic for example, its worker gets
/// [`RemoteError`](crate::ErrorKind::RemoteError) at once. Its tensors go with it:
///
/// ```compile_fail,E0505
/// # fn handle(request: pushmesh::Request) -> pushmesh::Result<f32> {
/// let x = request.slice::<f32>(0)?;
/// request.respond(()).run()?;
/// Ok(x[0])
/// # }
/// ```
pub struct Request {
    handle: Handle<sys::pushmesh_request>,
    /// Keeps alive the registered buffers that the pushes may lie in.
    node: Node,
}

/// A tensor that a worker expects in the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pull<'a> {
    /// Its label.
    pub key: u64,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its shape. The answer needs as many elements, in any shape.
    pub shape: &'a [usize],
}

impl Request {
    #[inline]
    pub(crate) fn new(handle: Handle<sys::pushmesh_request>, node: &Node) -> Self {
        Self { handle, node: node.share() }
    }

    #[inline]
    fn info(&self) -> &sys::pushmesh_request_info {
        // SAFETY: The contents are valid, and unchanged, until the request is released.
        unsafe { &*sys::pushmesh_request_describe(self.handle.get()) }
    }

    fn pushes(&self) -> &[sys::pushmesh_tensor] {
        let info = self.info();
        // SAFETY: It lasts as long as `info`.
        unsafe { ffi::borrow_list(info.push, info.push_count) }
    }

    /// The sender's rank.
    pub fn worker(&self) -> usize {
        self.info().worker as usize
    }

    /// The sender's [`Call::priority`].
    pub fn priority(&self) -> i32 {
        self.info().priority
    }

    /// The sender's [`Call::tag`].
    #[inline]
    pub fn tag(&self) -> u64 {
        self.info().tag
    }

    /// Whether the answer may have fewer rows than the pulls.
    pub fn allows_short(&self) -> bool {
        self.info().flags & sys::PUSHMESH_OP_ALLOW_SHORT != 0
    }

    /// The request's metadata.
    pub fn meta(&self) -> &[u8] {
        let info = self.info();
        // SAFETY: It lasts as long as `info`.
        unsafe { ffi::borrow_list(info.meta.cast(), info.meta_size) }
    }

    /// The key of each pushed tensor.
    pub fn keys(&self) -> &[u64] {
        let info = self.info();
        // SAFETY: They last as long as `info`.
        unsafe { ffi::borrow_list(info.push_keys, info.push_count) }
    }

    /// The pushed tensors, which are contiguous. Outside registered buffers they are on the device
    /// of the option `receive_device`. GPU work on them must end before the request is dropped, or
    /// come before an answer that is [ordered after its stream](Call::stream).
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = View<'_>> {
        // SAFETY: server.h: they are unchanged until the request is answered or released.
        self.pushes().iter().map(|raw| unsafe { View::from_library(raw) })
    }

    /// One pushed tensor. It fails if the worker sent fewer.
    pub fn tensor(&self, index: usize) -> Result<View<'_>> {
        let Some(raw) = self.pushes().get(index) else {
            let (worker, count) = (self.worker(), self.pushes().len());
            return Err(Error::invalid(format!(
                "there is no tensor {index}: worker {worker} pushed {count}"
            )));
        };
        // SAFETY: As in `tensors`.
        Ok(unsafe { View::from_library(raw) })
    }

    /// As [`Self::tensor`], to compute in place and then [echo](Self::echo).
    pub fn tensor_mut(&mut self, index: usize) -> Result<ViewMut<'_>> {
        // SAFETY: server.h: it is writable. No other request holds its memory, and this one is
        // borrowed mutably.
        self.tensor(index).map(|view| unsafe { ViewMut::new(view) })
    }

    /// The elements of one pushed tensor. It also fails if they are no `T`s in host memory.
    pub fn slice<T: Element>(&self, index: usize) -> Result<&[T]> {
        self.tensor(index)?.as_slice()
    }

    /// As [`Self::slice`], to compute in place and then [echo](Self::echo).
    pub fn slice_mut<T: Element>(&mut self, index: usize) -> Result<&mut [T]> {
        self.tensor_mut(index)?.into_slice()
    }

    /// What the worker expects.
    pub fn pulls(&self) -> impl ExactSizeIterator<Item = Pull<'_>> {
        let info = self.info();
        // SAFETY: The lists, and the shapes, last as long as `info`.
        unsafe {
            let keys = ffi::borrow_list(info.pull_keys, info.pull_count);
            ffi::borrow_list(info.pull, info.pull_count).iter().zip(keys).map(|(raw, &key)| Pull {
                key,
                dtype: Dtype::from_raw(raw.dtype),
                shape: ffi::borrow_list(raw.shape.cast(), raw.ndim as u64),
            })
        }
    }

    /// Answers with one tensor for each pull. The operation ends when they are free again. If they do
    /// not fit, both sides get [`Mismatch`](crate::ErrorKind::Mismatch).
    #[inline]
    pub fn respond<'a, L: TensorList>(self, tensors: L) -> Call<'a, Respond<'a>, L> {
        let kind = Respond { request: self, meta: &[], echo: false };
        Call::new(kind, tensors, |tensors, to| L::add_inputs(tensors, to))
    }

    /// Answers with the pushed tensors as they are now, which saves a server that computes in place
    /// a buffer.
    #[inline]
    pub fn echo<'a>(self) -> Call<'a, Respond<'a>, ()> {
        Call::bare(Respond { request: self, meta: &[], echo: true })
    }

    /// Gives the worker a [`RemoteError`](crate::ErrorKind::RemoteError) with this text. It does not
    /// block, and succeeds even if the worker is gone.
    pub fn fail(self, why: impl fmt::Display) -> Result<()> {
        let why = Text::new(&why.to_string().replace('\0', "\\0"), "the message")?;
        // SAFETY: The handle is live, and the text lasts for the call.
        check(|error| unsafe { sys::pushmesh_request_fail(self.handle.get(), why.get(), error) })
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("worker", &self.worker())
            .field("tag", &self.tag())
            .field("tensors", &self.tensors().collect::<Vec<_>>())
            .finish_non_exhaustive()
    }
}

/// See [`Request::respond`].
#[derive(Debug)]
pub struct Respond<'a> {
    request: Request,
    meta: &'a [u8],
    echo: bool,
}

impl Kind for Respond<'_> {
    type Output = ();

    fn node(&self) -> &Node {
        &self.request.node
    }

    #[inline]
    unsafe fn submit(&self, s: &Submission<'_>) -> Result<()> {
        let tensors = if self.echo { self.request.pushes() } else { s.inputs };
        // SAFETY: The caller's promise. As for an echo, server.h: a request's tensors are freed only
        // "after any answer in flight has ended".
        check(|error| unsafe {
            sys::pushmesh_request_respond(
                self.request.handle.get(),
                tensors.as_ptr(),
                tensors.len() as u64,
                self.meta.as_ptr().cast(),
                self.meta.len() as u64,
                s.options,
                s.op,
                error,
            )
        })
    }
}

impl<'a, B> Call<'a, Respond<'a>, B> {
    /// Up to 16 MiB for [`Reply::meta`](crate::Reply::meta).
    pub fn meta(mut self, meta: &'a [u8]) -> Self {
        self.plan.kind.meta = meta;
        self
    }

    /// Answers as [`Self::run`] does, and then receives the next request from a server or a
    /// [`Selection`]. It costs less than the two calls, unless it has options other than `meta`.
    ///
    /// ```
    /// fn serve(server: &pushmesh::Server) -> pushmesh::Result<()> {
    ///     let mut next = server.receive();
    ///     loop {
    ///         next = match next {
    ///             Err(error) if error.kind() == pushmesh::ErrorKind::Finished => return Ok(()),
    ///             request => request?.echo().and_receive(server),
    ///         };
    ///     }
    /// }
    /// ```
    #[inline]
    pub fn and_receive<'s>(mut self, from: impl Into<Selection<'s>>) -> Result<Request> {
        let from = from.into();
        if self.plan.has_options() {
            return self.run().and_then(|()| from.receive());
        }
        let (mut operands, mut given) = (Operands::default(), Described::new());
        self.plan.operands(&mut self.buffers, &mut operands)?;
        describe_all(&operands.inputs, &mut given);
        let Respond { request, meta, echo } = self.plan.kind;
        let tensors: *const [_] = if echo { request.pushes() } else { given.as_slice() };
        // SAFETY: They are the request's own, or borrowed from the buffers until this returns.
        unsafe { from.receive_after(request.handle, tensors, meta) }
    }
}
