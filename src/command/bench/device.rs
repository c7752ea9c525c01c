//! Where the buffers are, and which GPU each rank takes.

use crate::Group;

use crate::command::failure::Failure;
use crate::command::gpus::{self, Gpu};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Device {
    Cpu,
    Cuda,
}

/// Every rank's GPU. If a rank has none, all fail with its reason.
pub fn choose_gpus(world: &Group) -> Result<Vec<Gpu>, Failure> {
    let mine = gpus::list().map(|mut gpus| gpus.swap_remove(world.local_rank() % gpus.len()));
    let all = world.all_gather_bytes(&serde_json::to_vec(&mine).map_err(Failure::new)?)?;
    let members = (0..world.size()).filter_map(|rank| world.member(rank));
    let read = |(member, bytes): (_, Vec<u8>)| {
        let choice: Result<Gpu, String> =
            serde_json::from_slice(&bytes).unwrap_or_else(|error| Err(error.to_string()));
        choice.map_err(|why| {
            let why = ringway_base::text::printable(&why, 500);
            Failure::new(format!("--device cuda: {member} has no GPU: {why}"))
        })
    };
    members.zip(all).map(read).collect()
}
