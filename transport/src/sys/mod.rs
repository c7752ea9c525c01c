//! The system calls that connections need, apart from those on sockets.

mod mapping;
mod poll;
mod reactor;
mod tcp_info;
mod waker;

pub(crate) use mapping::{Mapping, page_bytes};
pub use poll::{Interest, PollSet};
pub use reactor::attach;
pub use tcp_info::{Delivery, PathHealth, Sending};
pub(crate) use tcp_info::{path_health, silent_for};
pub use waker::Waker;
