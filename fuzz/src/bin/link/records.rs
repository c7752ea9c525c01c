//! What connections add to a link's bytes: the records of shared memory and of rails, and the credits of verbs.

use std::collections::VecDeque;
use std::io::IoSlice;

use ringway_fuzz::pipe::{Pipe, PipeConnection};
use ringway_fuzz::{Input, assert_printable};
use ringway_transport::connection::ByteStream;
use ringway_transport::rails::{Estimate, MAX_RAILS, Striped};
use ringway_transport::{shm, verbs};

/// Bytes arrive whole until the memory has been overwritten. After that, a read still stays within the ring.
pub fn shared_memory(input: &mut Input<'_>) {
    let ring = input.pick(&[1 << 10, 4 << 10]);
    let mut pair = shm::fuzz::Pair::new(ring).unwrap();
    let (mut on_the_way, mut is_intact) = (<[VecDeque<u8>; 2]>::default(), true);
    let source = Vec::from_iter((0..2048).map(|at| (at % 251) as u8));
    while !input.is_empty() {
        let side = input.below(2);
        match input.below(6) {
            0 | 1 => {
                let bytes = &source[input.below(256)..][..input.below(256) * input.pick(&[1, 7])];
                let (first, second) = bytes.split_at(bytes.len() / 3);
                let taken = pair.end(side).write(&[first, second].map(IoSlice::new)).unwrap();
                on_the_way[1 - side].extend(&bytes[..taken]);
            }
            2 | 3 => {
                let mut direct = vec![0; input.below(256)];
                match pair.end(side).read(&mut direct, &mut []) {
                    Ok((placed, lent)) if is_intact => {
                        let expected = on_the_way[side].drain(..placed + lent.len());
                        assert!(expected.eq(direct[..placed].iter().chain(lent).copied()));
                        assert!(placed + lent.len() > 0 || on_the_way[side].is_empty());
                    }
                    Ok((placed, lent)) => assert!(placed + lent.len() < ring),
                    Err(error) => return assert!(!is_intact, "{error}"),
                }
                pair.end(side).recycle();
            }
            4 => {
                pair.end(side).arm(input.flag());
                pair.end(side).woken(0);
            }
            _ => {
                let (line, scale) = (input.below(256), input.pick(&[1, 16]));
                pair.overwrite(line, input.number().wrapping_mul(scale));
                is_intact = false;
            }
        }
    }
}

/// However the rails are cut into reads, they give the stream that a plain loop finds.
pub fn rails(input: &mut Input<'_>) {
    let (count, step_bytes) = (2 + input.below(MAX_RAILS - 1), 1 + input.below(256));
    let (mut direct, mut spare) = (vec![0; input.below(256)], vec![0; 1 + input.below(256)]);
    let contents = Vec::from_iter((0..count).map(|_| input.chunk()));
    let pipes = Vec::from_iter(contents.iter().map(|&bytes| {
        let pipe = Pipe::default();
        pipe.bytes().extend(bytes);
        pipe
    }));
    let rail =
        |pipe| (PipeConnection::new(pipe, &Pipe::default(), step_bytes), Estimate::Nominal(1000));
    let mut striped = Striped::new(pipes.iter().map(rail).collect());
    let unread = || pipes.iter().map(|pipe| pipe.bytes().len()).sum::<usize>();
    let mut stream = Vec::new();
    let refused = loop {
        let before = unread();
        match striped.read(&mut direct, &mut spare) {
            Ok((placed, lent)) => stream.extend(direct[..placed].iter().chain(lent)),
            Err(_) => break true,
        }
        if unread() == before {
            break false;
        }
    };
    assert_eq!((stream, refused), reference(contents));
}

/// The bytes of the records on `rails`, and whether a header that names no rail follows them.
fn reference(mut rails: Vec<&[u8]>) -> (Vec<u8>, bool) {
    let (mut stream, mut rail) = (Vec::new(), 0);
    while let Some(&[low, middle, high, next]) = rails[rail].split_off(..4) {
        if usize::from(next) >= rails.len() {
            return (stream, true);
        }
        let len = u32::from_le_bytes([low, middle, high, 0]) as usize;
        let Some(record) = rails[rail].split_off(..len) else {
            stream.extend(rails[rail]);
            break;
        };
        stream.extend(record);
        rail = next.into();
    }
    (stream, false)
}

/// Whatever lengths and refunds the peer's writes have, ours stay within its ring.
pub fn credits(input: &mut Input<'_>) {
    let their_ring = input.pick(&[4 << 10, 5001, (4 << 20) - 1]);
    let writes = std::iter::from_fn(|| {
        let [bytes, receives, refund] = [(); 3].map(|()| input.number() as u32);
        let immediate = (receives << 22) ^ refund.wrapping_mul(16);
        (!input.is_empty()).then_some((bytes.wrapping_mul(9), immediate))
    });
    verbs::fuzz::credits(their_ring, writes).err().into_iter().for_each(assert_printable);
}
