//! Checking a call's arguments, and making an operation for the engine from them.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Duration;

use ringway_base::{Fault, FaultKind};
use ringway_collectives::schedule::Collective;
use ringway_collectives::{Content, Edges};
use ringway_engine::{Call, Combine, CustomKernel, Message, Operation, Sizing};

use crate::buffers::sealed::{Input, Output, Side, Token};
use crate::driver::Part;
use crate::{Buffers, Plain, Reduction, element};

/// The members and the timeout of the group handle that a call is made on.
#[derive(Clone)]
pub(super) struct CallContext {
    /// Each rank's number in the world.
    pub(super) members: Arc<[u32]>,
    pub(super) rank: u32,
    /// This rank's number in the world.
    pub(super) me: u32,
    pub(super) timeout: Option<Duration>,
}

/// A collective's arguments, apart from its buffers.
pub(super) struct Spec {
    pub(super) collective: Collective,
    root: Option<usize>,
    combine: Option<Result<Combine, String>>,
    sizing: Sizing,
}

/// The number of elements of an input or output, and its counts if it was given any.
type Measure<'a> = (usize, Option<&'a [usize]>);

impl Spec {
    #[inline]
    pub(super) fn new(collective: Collective) -> Self {
        Self { collective, root: None, combine: None, sizing: Sizing::Known }
    }

    #[inline]
    pub(super) fn root(self, root: usize) -> Self {
        Self { root: Some(root), ..self }
    }

    #[inline]
    pub(super) fn reducing<T>(self, how: &impl Reduction<T>) -> Self {
        Self { combine: Some(how.combining(Token)), ..self }
    }

    pub(super) fn sizing(self, sizing: Sizing) -> Self {
        Self { sizing, ..self }
    }

    /// The user's function, if the collective reduces with one.
    pub(super) fn function(&self) -> Option<Arc<CustomKernel>> {
        match &self.combine {
            Some(Ok(Combine::Custom(function))) => Some(Arc::clone(function)),
            _ => None,
        }
    }
}

impl CallContext {
    pub(super) fn prepare<'a, T: Plain>(
        &self,
        spec: Spec,
        buffers: &'a mut (impl Buffers<T> + ?Sized),
    ) -> Part<'a> {
        let (input, output) = buffers.split(Token);
        self.prepare_sides(spec, input, output)
    }

    pub(super) fn prepare_sides<'a, T: Plain>(
        &self,
        spec: Spec,
        input: Option<Input<'a, T>>,
        output: Side<'_, &'a mut [T]>,
    ) -> Part<'a> {
        let measured = input.as_ref().map(|input| (input.len(), input.counts));
        let call = self.call::<T>(spec, measured, (output.len(), output.counts));
        let input = input.unwrap_or(Side::none()).pieces;
        call.map_err(|why| self.refusal(why))
            .and_then(|call| Part::new(Operation::Collective(call), input, output.pieces))
            .unwrap_or_else(|fault| Part::refused(fault.blaming(self.me)))
    }

    /// The call on buffers of these lengths, if it is [plain](ringway_engine::PlainCall) and its arguments are right.
    #[inline]
    pub(super) fn plain_call<T: Plain>(
        &self,
        spec: &Spec,
        input: Option<usize>,
        output: usize,
    ) -> Option<Call> {
        let (collective, size) = (spec.collective, self.members.len());
        let root = match spec.root {
            Some(root) if root >= size => return None,
            root => root.map(|root| root as u32),
        };
        let (given, kept) = collective.holdings(
            self.rank,
            root.unwrap_or(0),
            if collective.has_blocks() { size as u32 } else { 1 },
        );
        let (given, kept) = (given.len(), kept.len());
        let count = match input {
            Some(input) if given > 0 => {
                if given == 1 {
                    input
                } else {
                    input / given
                }
            }
            _ if given.max(kept) == 1 => output,
            _ => output / given.max(kept),
        };
        let fits =
            |len: usize, blocks: usize| blocks == 0 || count.checked_mul(blocks) == Some(len);
        let is_right = input.map_or(fits(output, given.max(kept)), |input| {
            fits(input, given) && fits(output, kept)
        });
        let combine = match &spec.combine {
            Some(Ok(Combine::Kernel(op, kernel))) => Some(Combine::Kernel(*op, *kernel)),
            Some(_) => return None,
            None => None,
        };
        let is_plain =
            element::check::<T>().is_none() && size_of::<T>() <= Content::MAX_ELEMENT_BYTES;
        (is_right && is_plain).then(|| Call {
            collective,
            content: element::content::<T>(count),
            edges: None,
            sizing: spec.sizing,
            check: None,
            combine,
            root,
            in_place: input.is_none(),
            timeout: self.timeout,
            lazy_deadline: false,
        })
    }

    pub(super) fn prepare_send<'a, T: Plain>(
        &self,
        source: Input<'a, T>,
        to: usize,
        tag: u64,
    ) -> Result<Part<'a>, Fault> {
        let message = self.message::<T>((source.len(), source.counts), Some(to), tag)?;
        let send = Part::new(Operation::Send(message), source.pieces, Side::none().pieces);
        send.map_err(|fault| fault.blaming(self.me))
    }

    pub(super) fn prepare_recv<'a, T: Plain>(
        &self,
        target: Output<'a, T>,
        from: Option<usize>,
        tag: u64,
    ) -> Result<Part<'a>, Fault> {
        let message = self.message::<T>((target.len(), target.counts), from, tag)?;
        let receive = Part::new(Operation::Receive(message), Side::none().pieces, target.pieces);
        receive.map_err(|fault| fault.blaming(self.me))
    }

    pub(super) fn prepare_recv_vec<'a, T: Plain + bytemuck::Zeroable>(
        &self,
        values: &'a mut Vec<T>,
        from: Option<usize>,
        tag: u64,
    ) -> Result<Part<'a>, Fault> {
        if size_of::<T>() == 0 {
            return Err(
                self.refusal("a message does not say how many elements of no size it has".into())
            );
        }
        Ok(Part::unsized_receive(self.message::<T>((0, None), from, tag)?, values))
    }

    pub(super) fn refusal(&self, why: String) -> Fault {
        Fault::new(FaultKind::Argument, why).blaming(self.me)
    }

    fn message<T: Plain>(
        &self,
        (count, counts): Measure<'_>,
        peer: Option<usize>,
        tag: u64,
    ) -> Result<Message, Fault> {
        let checked = || {
            if counts.is_some() {
                return Err("a message between two ranks has no blocks, and takes no counts".into());
            }
            let peer = peer.map(|peer| self.checked_rank("rank", peer)).transpose()?;
            let peer = peer.map(|peer| self.members[peer as usize]);
            let (content, timeout) = (content::<T>(count)?, self.timeout);
            let (takes_shorter, lazy_deadline) = (false, false);
            Ok(Message { peer, tag, content, takes_shorter, check: None, timeout, lazy_deadline })
        };
        checked().map_err(|why| self.refusal(why))
    }

    fn call<T: Plain>(
        &self,
        spec: Spec,
        input: Option<Measure<'_>>,
        output: Measure<'_>,
    ) -> Result<Call, String> {
        let Spec { collective, root, combine, sizing } = spec;
        let root = root.map(|root| self.checked_rank("root", root)).transpose()?;
        let size = self.members.len() as u32;
        let blocks = if collective.has_blocks() { size } else { 1 };
        let (given, kept) = collective.holdings(self.rank, root.unwrap_or(0), blocks);
        // In place, the one buffer has to serve as the larger of the two.
        let sides = match input {
            Some(input) => [("input", given, input), ("output", kept, output)],
            None if given.len() > kept.len() => {
                [("buffer", 0..0, output), ("buffer", given, output)]
            }
            None => [("buffer", 0..0, output), ("buffer", kept, output)],
        };
        let edges = self.edges(collective, [sides[0].2.1, sides[1].2.1])?;
        let mut count = None;
        for (index, (name, held, (len, _))) in
            sides.iter().enumerate().filter(|(_, side)| !side.1.is_empty())
        {
            let (start, end) = (held.start as usize, held.end as usize);
            if let Some(edges) = edges.as_ref().map(|edges| [&edges.input, &edges.output][index]) {
                let due = edges[end] - edges[start];
                if *len != due {
                    let part = match held.len() < blocks as usize {
                        true => ": on this rank it holds only this rank's block",
                        false => "",
                    };
                    return Err(format!(
                        "the {name} has {len} elements, but the counts give it {due}{part}"
                    ));
                }
                continue;
            }
            let each = if held.len() == 1 { *len } else { len / held.len() };
            if count.is_some_and(|count: usize| count.checked_mul(held.len()) != Some(*len)) {
                let times = |long, short| {
                    format!("among {size} ranks the {long} must be {size} times the {short}")
                };
                let rule = match sides[0].1.len().cmp(&held.len()) {
                    Ordering::Equal => "they must be equally long".into(),
                    Ordering::Less => times("output", "input"),
                    Ordering::Greater => times("input", "output"),
                };
                let input = sides[0].2.0;
                return Err(format!(
                    "the input has {input} elements and the output {len}, but {rule}"
                ));
            }
            if each * held.len() != *len {
                return Err(format!(
                    "the {name} has {len} elements, which {size} ranks cannot share evenly; use `Uneven`"
                ));
            }
            count = Some(each);
        }
        // Zero-sized elements carry no data, so their counts are ignored.
        let edges = edges.filter(|_| size_of::<T>() > 0);
        let (content, combine) = (content::<T>(count.unwrap_or(0))?, combine.transpose()?);
        let (in_place, timeout) = (input.is_none(), self.timeout);
        Ok(Call {
            collective,
            content,
            edges,
            sizing,
            check: None,
            combine,
            root,
            in_place,
            timeout,
            lazy_deadline: false,
        })
    }

    /// Where the blocks begin, given the counts of the input and of the output.
    fn edges(
        &self,
        collective: Collective,
        counts: [Option<&[usize]>; 2],
    ) -> Result<Option<Edges>, String> {
        let (name, size) = (collective.name(), self.members.len());
        let (input, output) = match counts {
            [None, None] => return Ok(None),
            _ if !collective.has_blocks() => {
                return Err(format!("{name} has no blocks, and takes no counts"));
            }
            [Some(input), Some(output)] => (input, output),
            _ if collective == Collective::AllToAll => {
                return Err(
                    "an uneven all_to_all needs counts for both its input and its output".into()
                );
            }
            [Some(counts), None] | [None, Some(counts)] => (counts, counts),
        };
        let edges = |counts: &[usize]| {
            if counts.len() != size {
                return Err(format!("there are {} counts for a group of {size}", counts.len()));
            }
            let mut edges = vec![0usize];
            for count in counts {
                let end =
                    edges[edges.len() - 1].checked_add(*count).filter(|&end| end <= MAX_COUNT);
                edges.push(end.ok_or_else(|| format!("the counts add up to over {MAX_COUNT}"))?);
            }
            Ok(Arc::<[usize]>::from(edges))
        };
        let edges = Edges { input: edges(input)?, output: edges(output)? };
        let (sent, received) = (input[self.rank as usize], output[self.rank as usize]);
        match collective {
            Collective::AllToAll if sent != received => Err(format!(
                "this rank's counts for itself differ: {sent} to send and {received} to receive"
            )),
            Collective::AllToAll => Ok(Some(edges)),
            _ if input != output => Err("the input's counts differ from the output's".into()),
            _ => Ok(Some(edges)),
        }
    }

    fn checked_rank(&self, what: &str, rank: usize) -> Result<u32, String> {
        match rank < self.members.len() {
            true => Ok(rank as u32),
            false => Err(format!("{what} {rank} is outside a group of {}", self.members.len())),
        }
    }
}

/// More elements than any memory holds, and few enough that their bytes can be counted.
const MAX_COUNT: usize = 1 << 46;

fn content<T: Plain>(count: usize) -> Result<Content, String> {
    let (size, limit) = (size_of::<T>(), Content::MAX_ELEMENT_BYTES);
    if size > limit {
        return Err(format!("an element has {size} bytes, over the limit of {limit}"));
    }
    Ok(element::content::<T>(count))
}
