//! Sound calls and messages, with their buffers.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ringway_collectives::kernel::{Kernel, ReduceOp, Scalar};
use ringway_collectives::schedule::Collective;
use ringway_collectives::{Content, Edges};
use ringway_engine::{Call, Check, Combine, Memory, Message, Operation, Sizing};
use ringway_fuzz::Input;

pub const TIMEOUT: Duration = Duration::from_secs(3);

pub struct Buffers {
    input: Vec<u8>,
    output: Vec<u8>,
}

// SAFETY: the bytes are on the heap, and nothing else touches them.
#[allow(unsafe_code)]
unsafe impl Memory for Buffers {
    fn input(&self, range: Range<usize>) -> &[u8] {
        &self.input[range]
    }

    fn output(&self, range: Range<usize>) -> &[u8] {
        &self.output[range]
    }

    fn output_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        &mut self.output[range]
    }

    fn both(&mut self, input: Range<usize>, output: Range<usize>) -> (&[u8], &mut [u8]) {
        (&self.input[input], &mut self.output[output])
    }
}

/// A rank, and something for it to do.
pub type Work = (u32, Operation, Buffers);

/// One collective, for each of `size` ranks.
pub fn collective(input: &mut Input<'_>, size: u32) -> Vec<Work> {
    use Collective::*;
    let collective = input.pick(&Collective::ALL);
    let count = if collective == Barrier { 0 } else { input.below(100) };
    let root = input.below(size as usize) as u32;
    let in_place = match collective {
        AllReduce => input.flag(),
        _ => matches!(collective, Broadcast | Barrier),
    };
    let uneven = collective.has_blocks() && input.flag();
    let combine = matches!(collective, AllReduce | Reduce | ReduceScatter).then(|| combine(input));
    let check = check(input).filter(|_| combine.is_none());
    let blocks = if collective.has_blocks() { size } else { 1 };
    let block_count = |from: u32, block: u32| match (uneven, collective) {
        (false, _) => count,
        (true, AllToAll) => count * ((2 * from + block) % 3) as usize / 2,
        (true, _) => count * (block % 3) as usize / 2,
    };
    let work = |rank| {
        let edges = |count: &dyn Fn(u32) -> usize| -> Arc<[usize]> {
            (0..=blocks).map(|end| (0..end).map(count).sum()).collect()
        };
        let sent = edges(&|block| block_count(rank, block));
        let received = edges(&|block| match collective {
            AllToAll => block_count(block, rank),
            _ => block_count(rank, block),
        });
        let span = |edges: &[usize], blocks: Range<u32>| {
            edges[blocks.end as usize] - edges[blocks.start as usize]
        };
        let (given, kept) = collective.holdings(rank, root, blocks);
        let buffers = buffers(if in_place { 0 } else { span(&sent, given) }, span(&received, kept));
        let call = Call {
            collective,
            content: content(count),
            edges: uneven.then_some(Edges { input: sent, output: received }),
            sizing: Sizing::Known,
            check,
            combine: combine.clone(),
            root: matches!(collective, Broadcast | Reduce | Gather | Scatter).then_some(root),
            in_place,
            timeout: Some(TIMEOUT),
            lazy_deadline: false,
        };
        (rank, Operation::Collective(call), buffers)
    };
    (0..size).map(work).collect()
}

/// Both ends of one message.
pub fn message(input: &mut Input<'_>, size: u32) -> Vec<Work> {
    let [from, to] = [(); 2].map(|()| input.below(size as usize) as u32);
    let (count, check) = (input.below(100), check(input));
    // A tag for each sender, so that a receive from any rank meets a message of its length.
    let (tag, source) = (from.into(), input.flag().then_some(from));
    let end = |peer| Message {
        peer,
        tag,
        content: content(count),
        check,
        timeout: Some(TIMEOUT),
        lazy_deadline: false,
        takes_shorter: count % 2 == 0,
    };
    vec![
        (from, Operation::Send(end(Some(to))), buffers(count, 0)),
        (to, Operation::Receive(end(source)), buffers(0, count)),
    ]
}

fn combine(input: &mut Input<'_>) -> Combine {
    match input.pick(&[Some(ReduceOp::Sum), Some(ReduceOp::Avg), None]) {
        Some(operation) => Combine::Kernel(operation, Kernel::new(Scalar::U32, operation).unwrap()),
        None => Combine::Custom(Arc::new(|out, mine, theirs, _| {
            assert!(out.len() == theirs.len() && mine.is_none_or(|mine| mine.len() == out.len()));
            true
        })),
    }
}

fn check(input: &mut Input<'_>) -> Option<Check> {
    input.flag().then_some(|bytes| !bytes.contains(&0xff))
}

fn content(count: usize) -> Content {
    Content { scalar: Some(Scalar::U32), format: None, element_bytes: 4, count }
}

fn buffers(input_count: usize, output_count: usize) -> Buffers {
    Buffers { input: vec![1; 4 * input_count], output: vec![1; 4 * output_count] }
}
