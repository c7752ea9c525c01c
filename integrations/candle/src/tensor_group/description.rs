//! What a rank tells the others about a call before any of the tensor travels.
//!
//! ringway compares only types and numbers of elements. Descriptions add shapes, and the place in the graph of
//! a gradient. In a collective every rank sees all descriptions, so all reach the same verdict.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;

use candle_core::{DType, Tensor};
use ringway::{Group, OutOfPlace};

use super::transfer::{TYPES, check_type};
use crate::{Error, ErrorKind, Result};

const MAX_DIMS: usize = 12;

/// The call, its two arguments, the type, the number of dimensions, and their lengths.
type Words = [u64; 5 + MAX_DIMS];

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Description {
    pub call: Call,
    /// A broadcast has none away from its root, and a refused send has none.
    pub form: Option<Form>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Call {
    AllGather {
        dim: usize,
    },
    ReduceScatter {
        dim: usize,
    },
    Broadcast {
        root: usize,
    },
    /// The backward pass of the recorded call with this number, which may divide the tensor along `dim`.
    Backward {
        number: u64,
        dim: Option<usize>,
    },
    Send,
}

/// The type and shape of a tensor that can travel.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Form {
    pub dtype: DType,
    pub dims: Vec<usize>,
}

impl Description {
    /// Returns every rank's form, if the ranks' calls fit together.
    pub fn agree(&self, group: &Group) -> Result<Vec<Option<Form>>> {
        let mut words = vec![Words::default(); group.size()];
        group.all_gather(&mut OutOfPlace([self.encode()], &mut words))?;
        let decode = |(rank, words)| {
            Self::decode(words).ok_or_else(|| malformed(self.call.name(), group, rank))
        };
        let all = words.iter().enumerate().map(decode).collect::<Result<Vec<_>>>()?;
        let shared = Vec::from_iter(all.iter().map(Self::shared_part));
        if shared.iter().any(|part| *part != shared[0]) {
            return Err(self.disagreement(group, &all, &shared));
        }
        Ok(all.into_iter().map(|description| description.form).collect())
    }

    pub fn send(&self, group: &Group, to: usize, tag: u64) -> Result<()> {
        Ok(group.send(&[self.encode()], to, tag)?)
    }

    pub fn recv(group: &Group, from: usize, tag: u64) -> Result<Self> {
        let mut words = [Words::default()];
        group.recv(&mut words, from, tag)?;
        let description = Self::decode(&words[0]).filter(|found| found.call == Call::Send);
        description.ok_or_else(|| malformed("recv", group, from))
    }

    /// The part that must be the same on all ranks.
    fn shared_part(&self) -> Self {
        let mut part = self.clone();
        match (self.call, &mut part.form) {
            (Call::AllGather { dim }, Some(form)) if dim < form.dims.len() => form.dims[dim] = 0,
            (Call::Broadcast { .. }, form) => *form = None,
            _ => {}
        }
        part
    }

    /// Blames the ranks outside the largest set that agree. Of equal sets, that with the lowest rank is right.
    fn disagreement(&self, group: &Group, all: &[Self], shared: &[Self]) -> Error {
        let mut votes = HashMap::<_, usize>::new();
        shared.iter().for_each(|part| *votes.entry(part).or_default() += 1);
        let ranks = 0..all.len();
        let right = ranks.clone().min_by_key(|&rank| Reverse(votes[&shared[rank]])).unwrap_or(0);
        let wrong = Vec::from_iter(ranks.filter(|&rank| shared[rank] != shared[right]));
        let shown = wrong.iter().find(|&&rank| all[rank].call != all[right].call);
        let (kind, what, shown) = match shown {
            Some(&rank) => (ErrorKind::Calls, "the ranks have reached different calls", rank),
            None => (ErrorKind::Structure, "the ranks' tensors do not fit together", wrong[0]),
        };
        let mut why =
            format!("{what}\n  rank {right}: {}\n  rank {shown}: {}", all[right], all[shown]);
        if [right, shown].iter().any(|&rank| matches!(all[rank].call, Call::Backward { .. })) {
            why += "\n  every rank must build the same graph, with its operands in the same order";
        }
        Error::new(kind, self.call.name(), why, group, &wrong)
    }

    fn encode(&self) -> Words {
        let mut words = Words::default();
        (words[0], words[1], words[2]) = match self.call {
            Call::AllGather { dim } => (1, dim as u64, 0),
            Call::ReduceScatter { dim } => (2, dim as u64, 0),
            Call::Broadcast { root } => (3, root as u64, 0),
            Call::Backward { number, dim } => (4, number, dim.map_or(0, |dim| dim as u64 + 1)),
            Call::Send => (5, 0, 0),
        };
        if let Some(Form { dtype, dims }) = &self.form {
            words[3] = TYPES.iter().position(|known| known == dtype).map_or(0, |at| at as u64 + 1);
            words[4] = dims.len() as u64;
            words[5..].iter_mut().zip(dims).for_each(|(word, &length)| *word = length as u64);
        }
        words
    }

    fn decode(&[call, argument, second, dtype, dim_count, ref dims @ ..]: &Words) -> Option<Self> {
        let call = match call {
            1 => Call::AllGather { dim: argument as usize },
            2 => Call::ReduceScatter { dim: argument as usize },
            3 => Call::Broadcast { root: argument as usize },
            4 => Call::Backward { number: argument, dim: (second as usize).checked_sub(1) },
            5 => Call::Send,
            _ => return None,
        };
        let Some(dtype) = dtype.checked_sub(1) else { return Some(Self { call, form: None }) };
        let dtype = *TYPES.get(dtype as usize)?;
        let dims =
            Vec::from_iter(dims.get(..dim_count as usize)?.iter().map(|&length| length as usize));
        let bytes = dims
            .iter()
            .try_fold(dtype.size_in_bytes(), |bytes, &length| bytes.checked_mul(length))?;
        isize::try_from(bytes).is_ok().then_some(Self { call, form: Some(Form { dtype, dims }) })
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.call.name();
        match self.call {
            Call::AllGather { dim } | Call::ReduceScatter { dim } => {
                write!(f, "{name} along dimension {dim}")?;
            }
            Call::Broadcast { root } => write!(f, "{name} from rank {root}")?,
            Call::Backward { number, dim } => {
                write!(f, "the gradient of call #{number}")?;
                dim.map_or(Ok(()), |dim| write!(f, " along dimension {dim}"))?;
            }
            Call::Send => f.write_str(name)?,
        }
        match &self.form {
            Some(Form { dtype, dims }) => write!(f, ", {} {dims:?}", dtype.as_str()),
            None => Ok(()),
        }
    }
}

impl Call {
    fn name(self) -> &'static str {
        match self {
            Self::AllGather { .. } => "all_gather",
            Self::ReduceScatter { .. } => "reduce_scatter",
            Self::Broadcast { .. } => "broadcast",
            Self::Backward { .. } => "backward",
            Self::Send => "send",
        }
    }
}

impl Form {
    /// The form of `tensor`, or why it cannot travel.
    pub fn of(tensor: &Tensor) -> Result<Self, String> {
        check_type(tensor.dtype())?;
        match tensor.rank() {
            ..=MAX_DIMS => Ok(Self { dtype: tensor.dtype(), dims: tensor.dims().to_vec() }),
            count => {
                Err(format!("the tensor has {count} dimensions, over the limit of {MAX_DIMS}"))
            }
        }
    }
}

/// Aborts the group, because what `rank` sends next can no longer be matched with a call.
pub(super) fn malformed(call: &str, group: &Group, rank: usize) -> Error {
    let why = format!("rank {rank} sent something other than the description of a tensor");
    let error =
        Error::new(ErrorKind::Group(ringway::ErrorKind::Protocol), call, why, group, &[rank]);
    group.abort(&error);
    error
}
