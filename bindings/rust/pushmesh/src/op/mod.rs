//! Operations in flight.
//!
//! A destructor may never run, so nothing here relies on one to keep memory valid. An operation
//! keeps its buffers in an allocation of its own, which is leaked with it, and buffers that borrow
//! are allowed only in a scope, which ends what was leaked.

mod pending;
mod prepared;

use std::marker::PhantomData;
use std::pin::Pin;
use std::ptr::{self, NonNull};
use std::task::{Context, Poll, ready};
use std::{fmt, mem, ops};

pub use pending::{Pending, wait_any};
pub use prepared::{Preparable, Prepared, Repeated};

use crate::call::{Kind, Outcome};
use crate::ffi::Handle;
use crate::scope::Ledger;
use crate::{Call, Failed, Result, Scope};

/// What an [`Op`] that succeeded gives back.
#[derive(Debug)]
pub struct Done<T, B> {
    /// What [`Call::run`] would have returned.
    pub output: T,
    /// The tensors that the call was given, as a tuple if it took several arguments of them.
    pub buffers: B,
}

/// A value at a fixed address, which no reference covers while the library uses its memory. A `Box`
/// would claim to be the only way to it each time it moved.
pub(crate) struct Parked<B>(NonNull<B>, PhantomData<B>);

// SAFETY: It owns a `B`, as a `Box` does.
unsafe impl<B: Send> Send for Parked<B> {}
// SAFETY: A shared reference gives no access to the `B`.
unsafe impl<B> Sync for Parked<B> {}
impl<B> Unpin for Parked<B> {}

impl<B> Parked<B> {
    pub fn new(value: B) -> Self {
        Self(NonNull::from(Box::leak(Box::new(value))), PhantomData)
    }

    pub fn get(&mut self) -> *mut B {
        self.0.as_ptr()
    }

    pub fn into_inner(self) -> B {
        // SAFETY: It came from a box, and our own destructor does not run.
        *unsafe { Box::from_raw(mem::ManuallyDrop::new(self).get()) }
    }
}

impl<B> Drop for Parked<B> {
    fn drop(&mut self) {
        // SAFETY: It came from a box.
        drop(unsafe { Box::from_raw(self.get()) });
    }
}

/// An operation in flight, which has the buffers `B` until it ends and then gives a `T`.
///
/// It goes on by itself. [Wait](Self::wait) for it, or await it on any executor. Dropping it
/// [cancels](Pending::cancel) it, which blocks until the buffers are free. The methods of
/// [`Pending`] apply too.
#[must_use = "dropping an operation cancels it"]
pub struct Op<'scope, T: Outcome, B> {
    // Fields are dropped in this order, so the operation has ended before its buffers go.
    pending: Pending<'scope>,
    parts: Option<(T::Seed, Parked<B>)>,
}

impl<K: Kind, B> Call<'_, K, B> {
    /// Submits the operation and returns at once. It owns its buffers, and gives them back.
    ///
    /// ```
    /// let worker = pushmesh::Worker::open()?;
    /// let op = worker.allreduce(vec![1.0f32; 1024]).start()?;
    /// // Other work goes here.
    /// let gradient: Vec<f32> = op.wait()?.buffers;
    /// # Ok::<(), pushmesh::Error>(())
    /// ```
    ///
    /// They cannot be borrowed, since `mem::forget` could end the borrow while the operation went on.
    /// [`Self::start_in`] takes those.
    ///
    /// ```compile_fail,E0597
    /// let worker = pushmesh::Worker::open().unwrap();
    /// let mut gradient = vec![1.0f32; 1024];
    /// std::mem::forget(worker.allreduce(&mut gradient).start());
    /// ```
    pub fn start(self) -> Result<Op<'static, K::Output, B>, Failed<B>>
    where
        B: 'static,
    {
        // SAFETY: The buffers borrow nothing that could end.
        unsafe { self.launch(None) }
    }

    /// As [`Self::start`], with buffers that may borrow from outside the [`scope`](crate::scope).
    pub fn start_in<'scope>(
        self,
        scope: &'scope Scope<'scope, '_>,
    ) -> Result<Op<'scope, K::Output, B>, Failed<B>>
    where
        B: 'scope,
    {
        // SAFETY: The buffers outlive the scope, which ends all that is left in its ledger.
        unsafe { self.launch(Some(scope.ledger())) }
    }

    /// # Safety
    /// If the result is leaked, what the buffers borrow lasts until the operation has ended.
    unsafe fn launch(self, ledger: Option<&Ledger>) -> Result<Op<'_, K::Output, B>, Failed<B>> {
        let (plan, mut parked) = (self.plan, Parked::new(self.buffers));
        let mut raw = ptr::null_mut();
        // SAFETY: `Op` touches the buffers again only when the operation has ended.
        match unsafe { plan.submit(&mut *parked.get(), &raw mut raw) } {
            Ok(seed) => {
                // SAFETY: The handle is ours.
                let pending = Pending::new(unsafe { Handle::new(raw) }, plan.kind.node(), ledger);
                Ok(Op { pending, parts: Some((seed, parked)) })
            }
            Err(error) => Err(Failed { error, buffers: parked.into_inner() }),
        }
    }
}

impl<T: Outcome, B> Op<'_, T, B> {
    /// Blocks until the operation has ended.
    ///
    /// # Panics
    /// If it has already given its result as a future.
    pub fn wait(mut self) -> Result<Done<T, B>, Failed<B>> {
        self.finish()
    }

    fn finish(&mut self) -> Result<Done<T, B>, Failed<B>> {
        assert!(self.parts.is_some(), "this operation has already given its result");
        let ended = self.pending.finish();
        let (seed, parked) = self.parts.take().expect("it was there just now");
        let buffers = parked.into_inner();
        match ended {
            Ok(op) => Ok(Done { output: T::new(op, seed), buffers }),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

impl<T: Outcome, B> Future for Op<'_, T, B> {
    type Output = Result<Done<T, B>, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(self.pending.poll_ended(context));
        Poll::Ready(self.finish())
    }
}

// There is no `DerefMut`: swapping two of these would part operations from their buffers.
impl<'scope, T: Outcome, B> ops::Deref for Op<'scope, T, B> {
    type Target = Pending<'scope>;

    fn deref(&self) -> &Pending<'scope> {
        &self.pending
    }
}

impl<'scope, T: Outcome, B> AsRef<Pending<'scope>> for Op<'scope, T, B> {
    fn as_ref(&self) -> &Pending<'scope> {
        &self.pending
    }
}

impl<T: Outcome, B> fmt::Debug for Op<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Op").field(&self.pending).finish()
    }
}

/// A [`Call`] that is awaited: an [`Op`], or the refusal to start one.
#[must_use = "dropping an operation cancels it"]
pub struct OpFuture<T: Outcome, B>(Result<Op<'static, T, B>, Option<Box<Failed<B>>>>);

/// ```
/// async fn average(worker: &pushmesh::Worker, gradient: Vec<f32>) -> pushmesh::Result<Vec<f32>> {
///     Ok(worker.allreduce(gradient).reduction(pushmesh::Reduction::Mean).await?.buffers)
/// }
/// ```
impl<K: Kind, B: 'static> IntoFuture for Call<'_, K, B> {
    type Output = Result<Done<K::Output, B>, Failed<B>>;
    type IntoFuture = OpFuture<K::Output, B>;

    fn into_future(self) -> Self::IntoFuture {
        OpFuture(self.start().map_err(|refusal| Some(Box::new(refusal))))
    }
}

impl<T: Outcome, B> Future for OpFuture<T, B> {
    type Output = Result<Done<T, B>, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match &mut self.0 {
            Ok(op) => Pin::new(op).poll(context),
            Err(refusal) => Poll::Ready(Err(*refusal.take().expect("polled after it was ready"))),
        }
    }
}

impl<T: Outcome, B> fmt::Debug for OpFuture<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OpFuture").field(&self.0).finish()
    }
}
