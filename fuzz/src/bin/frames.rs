//! The frame reader. However a stream is cut into reads, it finds the frames that a plain loop does.

#![no_main]

use libfuzzer_sys::fuzz_target;
use ringway_fuzz::Input;
use ringway_fuzz::pipe::{Pipe, PipeConnection};
use ringway_transport::link::{Header, MAX_PAYLOAD_BYTES, Reader, Sink, WireHeader};

fuzz_target!(|bytes: &[u8]| {
    let mut input = Input(bytes);
    let (step_bytes, piece_bytes) = (1 + input.below(256), 1 + input.below(256));
    let mut spare = vec![0; 1 + input.below(256)];
    let mut connection = PipeConnection::new(&Pipe::default(), &Pipe::default(), step_bytes);
    connection.incoming.bytes().extend(input.0);

    let mut sink = Collect { piece_bytes, payload: Vec::new(), frames: Vec::new() };
    let mut reader = Reader::default();
    let refused = loop {
        match reader.read(&mut connection, &mut spare, &mut sink) {
            Ok(0) => break false,
            Ok(_) => {}
            Err(_) => break true,
        }
    };
    assert_eq!((sink.frames, refused), reference(input.0));
});

/// The whole frames of `stream`, and whether a bad header follows them.
fn reference(mut stream: &[u8]) -> (Vec<(Header, Vec<u8>)>, bool) {
    let mut frames = Vec::new();
    while let Some(wire) = WireHeader::read(stream) {
        let header = wire.decode();
        if header.len as usize > MAX_PAYLOAD_BYTES || header.kind().is_none() {
            return (frames, true);
        }
        let Some(frame) = stream.split_off(..wire.frame_bytes()) else { break };
        frames.push((header, frame[wire.header_bytes()..].to_vec()));
    }
    (frames, false)
}

/// Has a place, in pieces, for as many bytes of a frame as its ordinal says, and takes the rest.
struct Collect {
    piece_bytes: usize,
    payload: Vec<u8>,
    frames: Vec<(Header, Vec<u8>)>,
}

impl Sink for Collect {
    /// Where the place ends.
    type Cursor = usize;

    fn begin(&mut self, header: &Header) -> Result<usize, String> {
        header.kind().ok_or("an unknown kind")?;
        self.payload = vec![0; header.len as usize + self.piece_bytes];
        Ok(header.ordinal as usize & !7)
    }

    fn place(&mut self, _: &Header, &end: &usize, offset: usize) -> Option<&mut [u8]> {
        (offset < end).then(|| &mut self.payload[offset..end.min(offset + self.piece_bytes)])
    }

    fn take(&mut self, header: &Header, _: &usize, offset: usize, bytes: &[u8]) {
        let end = offset + bytes.len();
        assert!(offset.is_multiple_of(8) && (end.is_multiple_of(8) || end == header.len as usize));
        self.payload[offset..end].copy_from_slice(bytes);
    }

    fn end(&mut self, header: &Header, _: usize) -> Result<(), String> {
        let payload = &self.payload[..header.len as usize];
        self.frames.push((*header, payload.to_vec()));
        Ok(())
    }
}
