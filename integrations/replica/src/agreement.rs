//! Learning whether the ranks agree, and if not, who differs and in what.
//!
//! Every branch here depends only on the result of a collective, so all ranks take the same one and
//! end with the same error. While they agree, only digests travel.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ringway::{Group, Op};
use xxhash_rust::xxh3::xxh3_64;

use crate::layout::{self, Entry};
use crate::text::{self, printable};
use crate::{Error, ErrorKind, Result, Tensors};

/// How many different answers, or names of parameters, a message shows.
const MAX_SHOWN: usize = 6;

/// Makes sure that all ranks are in the same `call` on the same `entries`, and turns `present` from
/// what this rank has into what any rank has.
///
/// As a rule that takes one allreduce, whose size does not depend on the model.
pub(crate) fn begin(
    group: &Group,
    call: &str,
    entries: &[Entry],
    present: &mut [bool],
) -> Result<()> {
    let encoded = layout::encode(entries);
    let digests = [call.as_bytes(), &encoded, bytemuck::cast_slice(present)].map(xxh3_64);
    match differing(group, &digests)?.first() {
        None => Ok(()),
        Some(0) => Err(different_calls(group, call)?),
        Some(1) => Err(different_structures(group, &encoded)?),
        Some(_) => Ok(group.all_reduce(present, Op::Or)?),
    }
}

/// Makes sure that all ranks hold the same bits for each of `entries` that is checked.
pub(crate) fn compare_values(
    group: &Group,
    entries: &[Entry],
    tensors: &mut dyn Tensors,
) -> Result<()> {
    let checked: Vec<_> = entries.iter().filter(|entry| entry.parameter.checked).collect();
    let (mut digests, mut bytes) = (Vec::new(), Vec::new());
    for entry in &checked {
        bytes.resize(entry.bytes, 0);
        entry.read(tensors, &mut bytes)?;
        digests.push(xxh3_64(&bytes));
    }
    let differing = differing(group, &digests)?;
    let Some((&first, others)) = differing.split_first() else { return Ok(()) };

    let name = |position: usize| printable(checked[position].parameter.name.as_bytes());
    let answers = Answers::gather(group, format!("digest {:016x}", digests[first]).as_bytes())?;
    let mut text = format!("the values of `{}` differ between ranks{}", name(first), answers.lines);
    if !others.is_empty() {
        let names: Vec<_> = others.iter().take(MAX_SHOWN).map(|&other| name(other)).collect();
        let rest = if others.len() > MAX_SHOWN { ", ..." } else { "" };
        text += &format!("\n  and those of {} more: {}{rest}", others.len(), names.join(", "));
    }
    text += "\n  broadcast the first weights, average the gradients before every step, and give \
             every rank the same optimiser";
    Err(Error::new(ErrorKind::Values, text, answers.minority).about(name(first)))
}

/// The number within the whole job of a rank of `group`, which is how ringway's errors count.
pub(crate) fn job_rank(group: &Group, rank: usize) -> usize {
    group.member(rank).map_or(rank, |member| member.world_rank())
}

/// The positions of the digests that are not the same on all ranks.
fn differing(group: &Group, digests: &[u64]) -> Result<Vec<usize>> {
    // The largest complement is the complement of the smallest.
    let mut bounds: Vec<u64> = digests.iter().flat_map(|&digest| [digest, !digest]).collect();
    group.all_reduce(&mut bounds, Op::Max)?;
    Ok((0..digests.len()).filter(|i| bounds[2 * i] != !bounds[2 * i + 1]).collect())
}

fn different_calls(group: &Group, call: &str) -> Result<Error> {
    let answers = Answers::gather(group, call.as_bytes())?;
    let text = format!(
        "the ranks make different calls{}\n  every rank must make the same calls in the same order",
        answers.lines
    );
    Ok(Error::new(ErrorKind::Calls, text, answers.minority))
}

/// Each rank compares its list with rank 0's, so that none has to hold everyone's.
fn different_structures(group: &Group, encoded: &[u8]) -> Result<Error> {
    let mut reference = encoded.to_vec();
    group.broadcast_bytes(&mut reference, 0)?;
    let (mine, theirs) = (layout::decode(encoded), layout::decode(&reference));
    let names = mine.keys().chain(theirs.keys());
    let first = names.filter(|&name| mine.get(name) != theirs.get(name)).min();

    // A name may be empty, so a mark tells it from having found none.
    let found = group.all_gather_bytes(&first.map_or(Vec::new(), |name| [b"!", *name].concat()))?;
    let name = found.iter().filter_map(|marked| marked.get(1..)).min().unwrap_or_default();
    let answers = Answers::gather(group, mine.get(name).copied().unwrap_or(b"no such parameter"))?;
    let name = printable(name);
    let text = format!(
        "the ranks' models differ in `{name}`{}\n  every rank must build the same model",
        answers.lines
    );
    Ok(Error::new(ErrorKind::Structure, text, answers.minority).about(name))
}

/// Every rank's answer to one question.
struct Answers {
    /// A line for each answer and the ranks that gave it, the commonest first.
    lines: String,
    /// The ranks that did not give the commonest.
    minority: Vec<usize>,
}

impl Answers {
    fn gather(group: &Group, answer: &[u8]) -> Result<Self> {
        let mut by_answer = BTreeMap::<_, Vec<_>>::new();
        for (rank, answer) in group.all_gather_bytes(answer)?.into_iter().enumerate() {
            by_answer.entry(answer).or_default().push(rank);
        }
        let mut sets = Vec::from_iter(by_answer);
        sets.sort_by_key(|(_, ranks)| (Reverse(ranks.len()), ranks[0]));

        let (mut lines, mut minority) = (String::new(), Vec::new());
        for (position, (answer, ranks)) in sets.iter().enumerate() {
            let mut in_job: Vec<_> = ranks.iter().map(|&rank| job_rank(group, rank)).collect();
            in_job.sort_unstable();
            if position < MAX_SHOWN {
                let who = match group.member(ranks[0]) {
                    Some(member) if ranks.len() == 1 => member.to_string(),
                    _ => text::ranks(&in_job),
                };
                lines += &format!("\n  {who}: {}", printable(answer));
            }
            if position > 0 {
                minority.extend(in_job);
            }
        }
        if sets.len() > MAX_SHOWN {
            lines += &format!("\n  the other ranks differ in {} more ways", sets.len() - MAX_SHOWN);
        }
        minority.sort_unstable();
        Ok(Self { lines, minority })
    }
}
