//! The options that operations share, and their blocking and asynchronous forms.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};

use pushmesh::kind::{Kind, Outcome, Preparable, Repeated};
use pushmesh::{AsTensor, Call, Op, Pending, Prepared, Result, Stream, StreamOrder};

use crate::memory::Cell;
use crate::words::{Command, hex};
use crate::{Driver, Object};

pub fn stream(command: &Command<'_>) -> Option<Stream> {
    // SAFETY: The runner names only streams that last as long as this process.
    command.value("stream").map(|handle: usize| unsafe { Stream::from_raw(handle as *mut _, 0) })
}

/// Applies one option, if it is given.
pub fn maybe<C, T>(call: C, value: Option<T>, set: impl FnOnce(C, T) -> C) -> C {
    match value {
        Some(value) => set(call, value),
        None => call,
    }
}

pub fn timed<'a, K, B>(command: &Command<'_>, call: Call<'a, K, B>) -> Call<'a, K, B> {
    maybe(call, command.timeout(), Call::timeout)
}

fn with_options<'a, K, B>(command: &Command<'a>, call: Call<'a, K, B>) -> Call<'a, K, B> {
    let call = maybe(timed(command, call), command.text("name"), Call::name);
    let call = maybe(call, command.value("priority"), Call::priority);
    let call = maybe(call, command.value("tag"), Call::tag);
    maybe(call, stream(command), |call, it| call.stream(it, StreamOrder::Within))
}

/// Spells the memory of a call's tensor, by its place among them.
pub type Contents<'a> = &'a dyn Fn(usize) -> String;

impl Driver {
    /// As [`Self::submit`], or with `prepare` prepares and keeps `call`, whose tensors are `cells`.
    pub fn submit_or_prepare<'a, K, B: 'static>(
        &self,
        command: &Command<'a>,
        call: Call<'a, K, B>,
        cells: Vec<Cell>,
        answer: impl Fn(&K::Output, Contents<'_>) -> String + 'static,
    ) -> Result<String>
    where
        K: Preparable<B, Output: Repeated<Latest = K::Output> + 'static>,
    {
        if command.switch("prepare") {
            return self.prepare(command, call, answer);
        }
        self.submit(command, call, move |output| answer(&output, &|index| cells[index].report()))
    }

    pub fn prepare<'a, K: Preparable<B, Output: 'static>, B: 'static>(
        &self,
        command: &Command<'a>,
        call: Call<'a, K, B>,
        answer: impl Fn(&<K::Output as Repeated>::Latest, Contents<'_>) -> String + 'static,
    ) -> Result<String> {
        let prepared = with_options(command, call).prepare()?;
        self.keep(command, Object::Prepared(RefCell::new(Box::new((prepared, answer)))));
        Ok(String::new())
    }

    /// Runs `call`, or with `as` starts and keeps it. `answer` comes after its tensors are back.
    pub fn submit<'a, K: Kind<Output: 'static>, B: 'static>(
        &self,
        command: &Command<'a>,
        call: Call<'a, K, B>,
        answer: impl FnOnce(K::Output) -> String + 'static,
    ) -> Result<String> {
        let call = with_options(command, call);
        if command.text("as").is_none() {
            return call.run().map(answer);
        }
        self.keep(command, Object::Op(Box::new((call.start()?, answer))));
        Ok(String::new())
    }

    pub fn operation(&self, command: &Command<'_>) -> Result<String> {
        if command.verb == "wait_any" {
            let ops: Vec<_> = command.items("ops").map(|name| self.get(name)).collect();
            let first = pushmesh::wait_any(ops.iter().map(|it| it.op()), command.timeout())?;
            return Ok(format!("index={first}"));
        }
        if let Object::Prepared(prepared) = &*self.on(command) {
            return prepared.borrow_mut().perform(command, self.tensors(command, "fill")?);
        }
        match command.verb {
            "done" => return Ok(format!("done={}", u8::from(self.on(command).op().is_done()))),
            "cancel" => {
                self.on(command).op().cancel();
                return Ok(String::new());
            }
            _ => {}
        }
        if let Some(timeout) = command.timeout() {
            self.on(command).op().wait_timeout(timeout)?;
        }
        let Object::Op(op) = self.take(command.required("on")) else { panic!("no operation") };
        op.finish(command.verb == "await")
    }
}

/// An operation with the way to spell its result.
pub trait Started {
    fn pending(&self) -> &Pending<'static>;
    fn finish(self: Box<Self>, awaited: bool) -> Result<String>;
}

impl<T: Outcome, B, F: FnOnce(T) -> String> Started for (Op<'static, T, B>, F) {
    fn pending(&self) -> &Pending<'static> {
        &self.0
    }

    fn finish(self: Box<Self>, awaited: bool) -> Result<String> {
        let (op, answer) = *self;
        let done = if awaited { block_on(op) } else { op.wait() }?;
        drop(done.buffers);
        Ok(answer(done.output))
    }
}

/// A prepared operation with the way to spell its results.
pub trait Repeating {
    fn perform(&mut self, command: &Command<'_>, fill: Vec<Cell>) -> Result<String>;
}

impl<T: Repeated, B, F: Fn(&T::Latest, Contents<'_>) -> String> Repeating for (Prepared<T, B>, F) {
    fn perform(&mut self, command: &Command<'_>, fill: Vec<Cell>) -> Result<String> {
        let (op, answer) = self;
        for (index, cell) in fill.iter().enumerate() {
            op.tensor_mut(index)?.into_bytes()?.copy_from_slice(cell.lend().view()?.as_bytes()?);
        }
        let rows = [command.list("rows"), command.list("splits")].concat();
        match command.verb {
            "done" => return Ok(format!("done={}", u8::from(op.is_done()))),
            "cancel" => {
                op.cancel();
                return Ok(String::new());
            }
            "start" => return op.start_with(&rows).map(|()| String::new()),
            "start_and_wait" => op.run_with(&rows)?,
            _ => {
                command.timeout().map_or(Ok(()), |timeout| op.wait_timeout(timeout))?;
                op.wait()?
            }
        };
        let contents = |index| hex(op.tensor(index).unwrap().as_bytes().unwrap());
        Ok(answer(op.output().unwrap(), &contents))
    }
}

fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Arc::new(Unpark(thread::current())).into());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}
