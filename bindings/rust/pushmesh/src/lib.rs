//! Moves tensors between the workers and servers of a training or inference job, over shared
//! memory, RDMA or TCP. Its peers may be written in C, C++, Python or Java.
//!
//! ```
//! # fn main() -> pushmesh::Result<()> {
//! // In a real job each process calls `Worker::open()` or `Server::open()`.
//! let mut job = pushmesh::LocalJob::open(1, 1)?;
//! let (worker, server) = (job.workers.remove(0), job.servers.remove(0));
//!
//! let serving = std::thread::spawn(move || -> pushmesh::Result<()> {
//!     for request in &server {
//!         let request = request?;
//!         let doubled: Vec<f32> = request.slice::<f32>(0)?.iter().map(|x| x * 2.0).collect();
//!         request.respond([&doubled]).run()?;
//!     }
//!     Ok(())
//! });
//!
//! let (x, mut y) = ([1.0f32, 2.0], [0.0f32; 2]);
//! worker.push_pull([&x], [&mut y]).run()?;
//! assert_eq!(y, [2.0, 4.0]);
//!
//! drop(worker); // The server's loop ends when every worker has left.
//! serving.join().unwrap()
//! # }
//! ```
//!
//! | To | See |
//! |---|---|
//! | join a job | [`Worker`], [`Server`], [`Scheduler`], [`Config`] |
//! | describe memory | [`AsTensor`], [`Tensor`], [`Node::alloc`], [`ViewMut::from_raw`] |
//! | block, overlap or await | [`Call`], [`Op`], [`scope`], [`Queue`], [`Server::receive_async`] |
//! | repeat one transfer | [`Call::prepare`], [`Prepared`], [`Call::and_receive`] |
//! | exchange tensors | [`Worker::push_pull`], [`Request`], [`Trace`] |
//! | follow servers that come and go | [`Worker::watch_servers`], [`Server::drain`] |
//! | run collectives | [`Worker::allreduce`] and the methods after it, [`Group`] |
//! | keep parameters on the servers | [`store`] |
//! | read and write another process's memory | [`endpoint`] |
//! | order work with a GPU | [`Stream`] |

#![warn(missing_docs, missing_debug_implementations)]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("Pushmesh needs a 64-bit target");

mod buffer;
mod call;
mod collective;
mod config;
mod dtype;
pub mod endpoint;
mod error;
mod exchange;
mod ffi;
mod local;
mod node;
mod op;
mod operands;
mod pool;
mod queue;
mod reactor;
mod registration;
mod reply;
mod request;
mod scheduler;
mod scope;
mod server;
pub mod store;
mod stream;
mod system;
mod tensor;
mod view;
mod worker;

pub use buffer::{Buffer, DeviceBuffer};
pub use call::Call;
pub use collective::{
    Compression, Gathered, Group, Joined, LiveServers, Members, Received, Reduction, Schedule,
};
pub use config::{Config, OptionInfo, options, parse_size};
pub use dtype::{Dtype, Element};
pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind, Failed, Result};
pub use exchange::{Exchange, ExchangeList};
#[cfg(feature = "half")]
pub use half::{bf16, f16};
pub use local::LocalJob;
pub use node::{Among, Node, Peer, Role, Starting};
pub use op::{Done, Op, OpFuture, Pending, Prepared, wait_any};
pub use operands::{AsTensor, AsTensorMut, TensorList, TensorListMut};
pub use pushmesh_sys as sys;
pub use queue::{Completion, Queue};
pub use registration::Registration;
pub use reply::{Replies, Reply, Trace};
pub use request::{Pull, Request};
pub use scheduler::Scheduler;
pub use scope::{Scope, scope};
pub use server::{Requests, Selection, Server};
pub use stream::{Hold, Paths, Stream, StreamOrder, map_pinned};
pub use system::{clock_ns, job_report, system_report, version};
pub use tensor::Tensor;
pub use view::{Device, View, ViewMut};
pub use worker::Worker;

/// The kinds of [`Call`]. They decide which options it has and what it gives.
pub mod kind {
    pub use crate::call::{Grouped, Kind, MayBeShort, Outcome};
    pub use crate::collective::kinds::*;
    pub use crate::endpoint::connection::{Notify, Transfer};
    pub use crate::exchange::{PushPull, PushPullMany};
    pub use crate::node::Barrier;
    pub use crate::op::{Preparable, Repeated};
    pub use crate::pool::WatchServers;
    pub use crate::request::Respond;
    pub use crate::store::kinds::*;
}
