//! From a program's untyped calls to the library's typed ones.

use std::time::Duration;

use bytemuck::Pod;
use ringway::{Buffers, Element, Group, OutOfPlace, Pending, Result};

use crate::program::{Call, Collective, Operation, Outcome, Scalar, Waiting};

/// A [`Pending`] of any type.
pub trait Handle {
    fn is_finished(&self) -> bool;
    fn wait_for(&self, limit: Duration) -> bool;
    fn wait(self: Box<Self>, how: Waiting) -> Result<Outcome>;
}

macro_rules! with_type {
    ($scalar:expr, $function:ident $arguments:tt) => {
        match $scalar {
            Scalar::I8 => $function::<i8> $arguments,
            Scalar::U8 => $function::<u8> $arguments,
            Scalar::I16 => $function::<i16> $arguments,
            Scalar::U32 => $function::<u32> $arguments,
            Scalar::I64 => $function::<i64> $arguments,
            Scalar::U64 => $function::<u64> $arguments,
        }
    };
}

/// The blocking and the started collectives have the same names and arguments.
macro_rules! collective {
    ($on:expr, $collective:expr, $buffers:expr) => {
        match $collective {
            Collective::AllReduce { op } => $on.all_reduce($buffers, op),
            Collective::Broadcast { root } => $on.broadcast($buffers, root),
            Collective::Reduce { op, root } => $on.reduce($buffers, op, root),
            Collective::AllGather => $on.all_gather($buffers),
            Collective::ReduceScatter { op } => $on.reduce_scatter($buffers, op),
            Collective::Gather { root } => $on.gather($buffers, root),
            Collective::Scatter { root } => $on.scatter($buffers, root),
            Collective::AllToAll => $on.all_to_all($buffers),
        }
    };
}

pub fn block(group: &Group, call: &Call) -> Result<Outcome> {
    with_type!(call.shape.scalar, block_as(group, call))
}

pub fn start(group: &Group, call: &Call) -> Box<dyn Handle> {
    with_type!(call.shape.scalar, start_as(group, call))
}

fn block_as<T: Element + Pod>(group: &Group, call: &Call) -> Result<Outcome> {
    let (input, mut buffer) = (call.input.as_deref().map(typed::<T>), typed::<T>(&call.buffer));
    let mut sender = None;
    match (call.operation, &input) {
        (Operation::Collective(collective), None) => collective!(group, collective, &mut buffer)?,
        (Operation::Collective(collective), Some(input)) => {
            collective!(group, collective, &mut OutOfPlace(input, &mut buffer))?
        }
        (Operation::Barrier, _) => return group.barrier().map(|()| Outcome::default()),
        (Operation::BroadcastBytes { root }, _) => {
            let mut bytes = call.buffer.clone();
            return group.broadcast_bytes(&mut bytes, root).map(|()| in_place(bytes));
        }
        (Operation::AllGatherBytes, _) => return group.all_gather_bytes(&call.buffer).map(parts),
        (Operation::Send { to, tag }, _) => group.send(&buffer, to, tag)?,
        (Operation::Recv { from, tag }, _) => group.recv(&mut buffer, from, tag)?,
        (Operation::RecvAny { tag }, _) => sender = Some(group.recv_any(&mut buffer, tag)?),
        (Operation::SendRecv { to, from, tag }, input) => {
            group.send_recv(&mut OutOfPlace(input.as_ref().unwrap(), &mut buffer), to, from, tag)?
        }
    }
    Ok(Outcome { buffers: input.into_iter().chain([buffer]).map(untyped).collect(), sender })
}

fn start_as<T: Element + Pod>(group: &Group, call: &Call) -> Box<dyn Handle> {
    let (input, buffer) = (call.input.as_deref().map(typed::<T>), typed::<T>(&call.buffer));
    let start = group.start();
    match (call.operation, input) {
        (Operation::Collective(collective), None) => {
            handle(start_collective(group, collective, buffer), in_place)
        }
        (Operation::Collective(collective), Some(input)) => {
            handle(start_collective(group, collective, OutOfPlace(input, buffer)), out_of_place)
        }
        (Operation::Barrier, _) => handle(start.barrier(), |()| Outcome::default()),
        (Operation::BroadcastBytes { root }, _) => {
            handle(start.broadcast_bytes(call.buffer.clone(), root), in_place)
        }
        (Operation::AllGatherBytes, _) => {
            handle(start.all_gather_bytes(call.buffer.clone()), parts)
        }
        (Operation::Send { to, tag }, _) => handle(start.send(buffer, to, tag), in_place),
        (Operation::Recv { from, tag }, _) => handle(start.recv(buffer, from, tag), in_place),
        (Operation::RecvAny { tag }, _) => {
            handle(start.recv_any(buffer, tag), |(buffer, sender)| Outcome {
                sender: Some(sender),
                ..in_place(buffer)
            })
        }
        (Operation::SendRecv { to, from, tag }, input) => {
            handle(start.send_recv(OutOfPlace(input.unwrap(), buffer), to, from, tag), out_of_place)
        }
    }
}

fn start_collective<T: Element, B: Buffers<T> + Send + 'static>(
    group: &Group,
    collective: Collective,
    buffers: B,
) -> Pending<B> {
    collective!(group.start(), collective, buffers)
}

fn handle<O: 'static>(pending: Pending<O>, outcome: fn(O) -> Outcome) -> Box<dyn Handle> {
    Box::new(Started { pending, outcome })
}

struct Started<O> {
    pending: Pending<O>,
    outcome: fn(O) -> Outcome,
}

impl<O> Handle for Started<O> {
    fn is_finished(&self) -> bool {
        self.pending.is_finished()
    }

    fn wait_for(&self, limit: Duration) -> bool {
        self.pending.wait_for(limit)
    }

    fn wait(self: Box<Self>, how: Waiting) -> Result<Outcome> {
        let output = match how {
            Waiting::Block => self.pending.wait(),
            Waiting::Await => tokio::runtime::Builder::new_current_thread()
                .build()
                .unwrap()
                .block_on(self.pending),
        };
        output.map(self.outcome)
    }
}

fn in_place<T: Pod>(buffer: Vec<T>) -> Outcome {
    parts(vec![untyped(buffer)])
}

fn out_of_place<T: Pod>(OutOfPlace(input, output): OutOfPlace<Vec<T>, Vec<T>>) -> Outcome {
    parts(vec![untyped(input), untyped(output)])
}

fn parts(buffers: Vec<Vec<u8>>) -> Outcome {
    Outcome { buffers, sender: None }
}

fn typed<T: Pod>(bytes: &[u8]) -> Vec<T> {
    bytemuck::pod_collect_to_vec(bytes)
}

fn untyped<T: Pod>(values: Vec<T>) -> Vec<u8> {
    bytemuck::cast_slice(&values).to_vec()
}
