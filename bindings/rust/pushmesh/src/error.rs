use std::{error, fmt, io};

use crate::ffi::{self, Handle};
use crate::{Peer, Role, sys};

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum ErrorKind {
    /// The call was refused and changed nothing.
    InvalidArgument = sys::PUSHMESH_INVALID_ARGUMENT,
    /// A deadline passed.
    Timeout = sys::PUSHMESH_TIMEOUT,
    /// A node that the call needs died, froze or left.
    PeerLost = sys::PUSHMESH_PEER_LOST,
    /// Two nodes disagree; the message has both values.
    Mismatch = sys::PUSHMESH_MISMATCH,
    /// A server failed or dropped the request, or another worker gave the operation up.
    RemoteError = sys::PUSHMESH_REMOTE_ERROR,
    /// The node is closed, or was inherited through `fork`.
    Closed = sys::PUSHMESH_CLOSED,
    /// The operation was cancelled.
    Cancelled = sys::PUSHMESH_CANCELLED,
    /// No more requests will come: every worker has left, or the server has drained.
    Finished = sys::PUSHMESH_FINISHED,
    /// Memory, or a stated limit on it, ran out.
    OutOfMemory = sys::PUSHMESH_OUT_OF_MEMORY,
    /// The system lacks or refused a port, device or resource.
    Unavailable = sys::PUSHMESH_UNAVAILABLE,
    /// A defect in the library, or a failure that only a later release of this crate can name.
    Internal = sys::PUSHMESH_INTERNAL,
}

impl ErrorKind {
    pub(crate) fn from_status(status: sys::pushmesh_status) -> Self {
        match status as u32 {
            sys::PUSHMESH_INVALID_ARGUMENT => Self::InvalidArgument,
            sys::PUSHMESH_TIMEOUT => Self::Timeout,
            sys::PUSHMESH_PEER_LOST => Self::PeerLost,
            sys::PUSHMESH_MISMATCH => Self::Mismatch,
            sys::PUSHMESH_REMOTE_ERROR => Self::RemoteError,
            sys::PUSHMESH_CLOSED => Self::Closed,
            sys::PUSHMESH_CANCELLED => Self::Cancelled,
            sys::PUSHMESH_FINISHED => Self::Finished,
            sys::PUSHMESH_OUT_OF_MEMORY => Self::OutOfMemory,
            sys::PUSHMESH_UNAVAILABLE => Self::Unavailable,
            _ => Self::Internal,
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: The name is static.
        f.pad(unsafe { ffi::borrow_text(sys::pushmesh_status_name(*self as i32)) }.unwrap_or(""))
    }
}

/// A failure: its kind, its cause in words, and the peer that it concerns.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: String,
    peer: Option<Peer>,
}

impl Error {
    /// An error of the caller's own, for implementations of [`AsTensor`](crate::AsTensor).
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), peer: None }))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[cold]
    pub(crate) fn from_library(
        status: sys::pushmesh_status,
        error: Option<Handle<sys::pushmesh_error>>,
    ) -> Self {
        let Some(error) = error else {
            let kind = ErrorKind::from_status(status);
            return Self::new(kind, kind.to_string());
        };
        // SAFETY: The handle is live, and the message is copied before it is released.
        unsafe {
            let role = Role::from_raw(sys::pushmesh_error_peer_role(error.get()));
            let rank = usize::try_from(sys::pushmesh_error_peer_rank(error.get())).ok();
            Self(Box::new(Details {
                kind: ErrorKind::from_status(sys::pushmesh_error_code(error.get())),
                message: ffi::copy_text(sys::pushmesh_error_message(error.get())),
                peer: role.map(|role| Peer { role, rank }),
            }))
        }
    }

    /// Why the call failed.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The cause in words.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The node that was lost, failed the request or disagreed.
    pub fn peer(&self) -> Option<Peer> {
        self.0.peer
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

// It is what `unwrap` and a failing `main` print, so it reads as a sentence.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind(), self.message())
    }
}

impl error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidArgument => io::ErrorKind::InvalidInput,
            ErrorKind::Timeout => io::ErrorKind::TimedOut,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionAborted,
            ErrorKind::Mismatch => io::ErrorKind::InvalidData,
            ErrorKind::Closed => io::ErrorKind::NotConnected,
            ErrorKind::OutOfMemory => io::ErrorKind::OutOfMemory,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// The error of a call that had taken ownership of something, which it gives back. `?` turns it
/// into an [`Error`].
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// What the call had taken. The contents of destinations are undefined, but initialized.
    pub buffers: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> error::Error for Failed<B> {}
