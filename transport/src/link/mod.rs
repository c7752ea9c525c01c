//! Frames over a stream of bytes.

mod frame;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub use frame::{GroupId, HEADER_BYTES, Header, Kind, MAX_PAYLOAD_BYTES, Position};
pub use reader::{ReadError, Reader, Sink};
pub use writer::Writer;
