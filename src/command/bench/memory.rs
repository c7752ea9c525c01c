//! The two buffers of a rank, and the refusal of sizes that the host cannot hold.

use std::fs;

use crate::Group;

use super::number::Number;
use crate::command::failure::Failure;

/// Allocated once, in words so as to be aligned for every type.
pub struct Buffers {
    input: Box<dyn AsMut<[u64]>>,
    output: Box<dyn AsMut<[u64]>>,
}

impl Buffers {
    /// They are registered with `group`, if one is given.
    pub fn new(bytes: usize, group: Option<&Group>) -> Result<Self, Failure> {
        let allocate = || {
            let (mut buffer, words) = (Vec::new(), bytes.div_ceil(size_of::<u64>()));
            buffer.try_reserve_exact(words).map_err(|_| {
                Failure::new(format!("cannot allocate two buffers of {bytes} bytes; lower -e"))
            })?;
            buffer.resize(words, 0);
            Ok::<Box<dyn AsMut<[u64]>>, Failure>(match group {
                Some(group) => Box::new(group.register(buffer)),
                None => Box::new(buffer),
            })
        };
        Ok(Self { input: allocate()?, output: allocate()? })
    }

    /// The input and the output.
    pub fn view<T: Number>(&mut self, inputs: usize, outputs: usize) -> (&mut [T], &mut [T]) {
        let [input, output] = [&mut self.input, &mut self.output]
            .map(|words| bytemuck::cast_slice_mut((**words).as_mut()));
        (&mut input[..inputs], &mut output[..outputs])
    }
}

/// Linux grants more memory than it has, and kills some process when it is touched. So an
/// allocation that succeeds proves little.
pub fn check_host(bytes: usize, ranks_on_host: usize) -> Result<(), Failure> {
    let needed = 2 * bytes as u128 * ranks_on_host as u128;
    match [free_on_host(), limit_of_container()].into_iter().flatten().min() {
        Some(available) if needed > available => Err(Failure::new(format!(
            "cannot allocate two buffers of {bytes} bytes a rank: that is {} MiB on this host, \
             and {} MiB are available; lower -e",
            needed >> 20,
            available >> 20
        ))),
        _ => Ok(()),
    }
}

fn free_on_host() -> Option<u128> {
    let table = fs::read_to_string("/proc/meminfo").ok()?;
    let line = table.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<u128>().ok()? << 10)
}

fn limit_of_container() -> Option<u128> {
    fs::read_to_string("/sys/fs/cgroup/memory.max").ok()?.trim().parse().ok()
}
