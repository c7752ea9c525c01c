//! One rank of the scale benchmark. `scale.py` says what it prints.

use std::error::Error;
use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use ringway::{Group, Op};

const COUNT: usize = 1_000_003;

fn main() -> Result<(), Box<dyn Error>> {
    let mut values = vec![1f32; COUNT];
    let (before, called) = (status("RssAnon:")?, now()?);
    let world = Group::from_env()?;
    let joined = now()?;
    world.all_reduce(&mut values[..1], Op::Max)?;
    world.all_reduce(&mut values, Op::Sum)?;
    let reduced = now()?;
    if values.iter().any(|&value| value != world.size() as f32) {
        return Err("wrong sum".into());
    }
    let targets =
        fs::read_dir("/proc/self/fd")?.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    let sockets = targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count();
    let (kib, threads) = (status("RssAnon:")? - before, status("Threads:")?);
    println!("scale {called} {joined} {reduced} {kib} {sockets} {threads}");
    world.barrier()?;
    Ok(world.close()?)
}

fn now() -> Result<f64, Box<dyn Error>> {
    Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64())
}

fn status(field: &str) -> Result<i64, Box<dyn Error>> {
    let status = fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(value.ok_or(field)?.parse()?)
}
