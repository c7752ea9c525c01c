//! The results of a thread's calls, worked out one step after another without the library.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ringway::Op;

use crate::program::{Action, Collective, GroupId, Operation, Outcome, Scalar, StepId, Thread};

/// The right outcomes of each call. A call has one, except that a withdrawn receive has none, and a
/// `recv_any` with several senders has one for each.
pub type Expected = HashMap<StepId, Vec<Outcome>>;

pub fn evaluate(thread: &Thread) -> Expected {
    let mut expected = Expected::new();
    // By group and member, that member's collectives in order.
    let mut collectives: HashMap<GroupId, Vec<Vec<StepId>>> = HashMap::new();
    // By group, receiver and tag.
    let mut queues: HashMap<(GroupId, usize, u64), Queue> = HashMap::new();

    for (id, step) in thread.steps.iter().enumerate() {
        match &step.action {
            Action::Call(call) | Action::Start(call) => {
                let (group, caller) = (call.group, thread.caller(id));
                if call.operation.is_collective() {
                    let members = || vec![Vec::new(); thread.groups[group].len()];
                    collectives.entry(group).or_insert_with(members)[caller].push(id);
                }
                if let Operation::Send { to, tag } | Operation::SendRecv { to, tag, .. } =
                    call.operation
                {
                    queues.entry((group, to, tag)).or_default().send(thread, id);
                }
                if let Operation::Send { .. } = call.operation {
                    expected.insert(id, vec![outcome(thread, id, call.buffer.clone())]);
                }
                if let Some(tag) = receive_tag(call.operation) {
                    queues.entry((group, caller, tag)).or_default().post(thread, id);
                }
            }
            &Action::DropHandle(handle) => {
                let call = thread.call(handle);
                if let Some(tag) = receive_tag(call.operation) {
                    let key = (call.group, thread.caller(handle), tag);
                    queues.entry(key).or_default().withdraw(thread, handle);
                }
            }
            _ => {}
        }
    }

    for members in collectives.values() {
        for number in 0..members[0].len() {
            let steps: Vec<_> = members.iter().map(|steps| steps[number]).collect();
            let outcomes = collective(thread, &steps).into_iter().map(|outcome| vec![outcome]);
            expected.extend(steps.iter().copied().zip(outcomes));
        }
    }
    queues.values().for_each(|queue| expected.extend(queue.outcomes(thread)));
    expected
}

fn receive_tag(operation: Operation) -> Option<u64> {
    match operation {
        Operation::Recv { tag, .. }
        | Operation::RecvAny { tag }
        | Operation::SendRecv { tag, .. } => Some(tag),
        _ => None,
    }
}

/// The outcome of a call that leaves its input alone, and `buffer` in its buffer.
fn outcome(thread: &Thread, step: StepId, buffer: Vec<u8>) -> Outcome {
    let buffers = thread.call(step).input.iter().cloned().chain([buffer]).collect();
    Outcome { buffers, sender: None }
}

/// The sends and receives of one group, receiver and tag. A lower step is an older one.
#[derive(Default)]
struct Queue {
    unmatched_sends: BTreeSet<StepId>,
    unmatched_receives: BTreeSet<StepId>,
    /// The send that each receive has taken.
    matched: BTreeMap<StepId, StepId>,
}

impl Queue {
    fn send(&mut self, thread: &Thread, send: StepId) {
        match self.unmatched_receives.iter().find(|&&receive| takes(thread, receive, send)) {
            Some(&receive) => self.pair(receive, send),
            None => _ = self.unmatched_sends.insert(send),
        }
    }

    fn post(&mut self, thread: &Thread, receive: StepId) {
        match self.unmatched_sends.iter().find(|&&send| takes(thread, receive, send)) {
            Some(&send) => self.pair(receive, send),
            None => _ = self.unmatched_receives.insert(receive),
        }
    }

    fn withdraw(&mut self, thread: &Thread, receive: StepId) {
        self.unmatched_receives.remove(&receive);
        if let Some(send) = self.matched.remove(&receive) {
            self.send(thread, send);
        }
    }

    fn pair(&mut self, receive: StepId, send: StepId) {
        self.unmatched_receives.remove(&receive);
        self.unmatched_sends.remove(&send);
        self.matched.insert(receive, send);
    }

    fn outcomes(&self, thread: &Thread) -> Vec<(StepId, Vec<Outcome>)> {
        assert!(
            self.unmatched_sends.is_empty() && self.unmatched_receives.is_empty(),
            "the generator left a send or a receive unmatched"
        );
        let senders: BTreeSet<_> = self.matched.values().map(|&send| thread.caller(send)).collect();
        let outcomes = |(&receive, &send): (&StepId, &StepId)| {
            let any = matches!(thread.call(receive).operation, Operation::RecvAny { .. });
            let delivered = |send| {
                let call = thread.call(send);
                let message = call.input.as_ref().unwrap_or(&call.buffer).clone();
                let sender = any.then(|| thread.caller(send));
                Outcome { sender, ..outcome(thread, receive, message) }
            };
            // Messages from different ranks may arrive in any order.
            match any && senders.len() > 1 {
                true => (receive, self.matched.values().copied().map(delivered).collect()),
                false => (receive, vec![delivered(send)]),
            }
        };
        self.matched.iter().map(outcomes).collect()
    }
}

fn takes(thread: &Thread, receive: StepId, send: StepId) -> bool {
    match thread.call(receive).operation {
        Operation::Recv { from, .. } | Operation::SendRecv { from, .. } => {
            from == thread.caller(send)
        }
        _ => true,
    }
}

/// Each member's outcome of the collective that the members call in `steps`.
fn collective(thread: &Thread, steps: &[StepId]) -> Vec<Outcome> {
    let buffer = |&step: &StepId| thread.call(step).buffer.clone();
    let buffers = match thread.call(steps[0]).operation {
        Operation::Collective(collective) => return typed(thread, steps, collective),
        Operation::BroadcastBytes { root } => vec![buffer(&steps[root])],
        Operation::AllGatherBytes => steps.iter().map(buffer).collect(),
        _ => Vec::new(),
    };
    vec![Outcome { buffers, sender: None }; steps.len()]
}

fn typed(thread: &Thread, steps: &[StepId], collective: Collective) -> Vec<Outcome> {
    use Collective::*;

    let shape = thread.call(steps[0]).shape;
    let block = |rank: usize| rank * shape.bytes()..(rank + 1) * shape.bytes();
    let input = |(rank, &step): (usize, &StepId)| match (thread.call(step), collective) {
        (call, _) if call.input.is_some() => call.input.as_deref().unwrap(),
        (call, AllGather) => &call.buffer[block(rank)],
        (call, Gather { root }) if rank == root => &call.buffer[block(rank)],
        (call, _) => &call.buffer[..],
    };
    let inputs: Vec<&[u8]> = steps.iter().enumerate().map(input).collect();
    let whole = match collective {
        AllReduce { op } | Reduce { op, .. } | ReduceScatter { op } => {
            reduce(&inputs, shape.scalar, op)
        }
        Broadcast { root } | Scatter { root } => inputs[root].to_vec(),
        AllGather | Gather { .. } => inputs.concat(),
        AllToAll => Vec::new(),
    };
    let result = |(rank, &step): (usize, &StepId)| {
        let mut buffer = thread.call(step).buffer.clone();
        match collective {
            Reduce { root, .. } | Gather { root } if rank != root => {}
            ReduceScatter { .. } | Scatter { .. } => {
                let place = if buffer.len() == whole.len() { block(rank) } else { block(0) };
                buffer[place].copy_from_slice(&whole[block(rank)]);
            }
            AllToAll => {
                for (sender, input) in inputs.iter().enumerate() {
                    buffer[block(sender)].copy_from_slice(&input[block(rank)]);
                }
            }
            _ => buffer.copy_from_slice(&whole),
        }
        outcome(thread, step, buffer)
    };
    steps.iter().enumerate().map(result).collect()
}

fn reduce(inputs: &[&[u8]], scalar: Scalar, op: Op) -> Vec<u8> {
    let combine = |a: i128, b: i128| match op {
        Op::Sum | Op::Avg => a + b,
        Op::Prod => a.wrapping_mul(b),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
        _ => unreachable!("the generator does not use {op:?}"),
    };
    let mut result = Vec::with_capacity(inputs[0].len());
    for index in 0..inputs[0].len() / scalar.bytes() {
        let value = inputs.iter().map(|input| scalar.read(input, index)).reduce(combine).unwrap();
        scalar.push(&mut result, if op == Op::Avg { value / inputs.len() as i128 } else { value });
    }
    result
}
