//! Connections in memory.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::{Arc, Mutex, MutexGuard};

use ringway_transport::connection::{Batching, ByteStream, Medium, PathInfo, Readiness};

/// One direction of a connection. Its clones share its bytes.
#[derive(Clone, Default)]
pub struct Pipe(Arc<Mutex<VecDeque<u8>>>);

impl Pipe {
    pub fn bytes(&self) -> MutexGuard<'_, VecDeque<u8>> {
        self.0.lock().unwrap()
    }
}

/// A connection that moves at most `step_bytes` at a time.
pub struct PipeConnection {
    pub incoming: Pipe,
    pub outgoing: Pipe,
    pub step_bytes: usize,
}

impl ByteStream for PipeConnection {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (mut bytes, mut taken) = (self.outgoing.bytes(), 0);
        for part in parts {
            let part = &part[..part.len().min(self.step_bytes - taken)];
            bytes.extend(part);
            taken += part.len();
        }
        Ok(taken)
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        let mut bytes = self.incoming.bytes();
        let len = bytes.len().min(direct.len() + spare.len()).min(self.step_bytes);
        let placed = len.min(direct.len());
        io::Read::read_exact(&mut *bytes, &mut direct[..placed])?;
        io::Read::read_exact(&mut *bytes, &mut spare[..len - placed])?;
        Ok((placed, &spare[..len - placed]))
    }
}

impl Batching for PipeConnection {}

impl Readiness for PipeConnection {}

impl PathInfo for PipeConnection {
    fn medium(&self) -> Medium {
        Medium::Tcp
    }

    fn path(&self) -> &str {
        "a pipe"
    }
}
