//! Running a program of the user's choice as the ranks of a cluster.

use std::time::Duration;

use tempfile::TempDir;

use crate::cluster::Cluster;
use crate::lab::{MASTER_PORT, processes};

const LIMIT: Duration = Duration::from_secs(3600);

/// Returns what the ranks printed. `words` is not empty.
pub fn run(cluster: &Cluster, words: &[String]) -> Result<String, String> {
    let (lab, _daemons) = cluster.build().ok_or("no cluster can be built here")?;
    let rank = |rank: usize| {
        let mut command = lab.command(&cluster.host_of(rank), &words[0]);
        command.args(&words[1..]);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", cluster.ranks.to_string());
        command.env("MASTER_ADDR", cluster.host_of(0)).env("MASTER_PORT", MASTER_PORT.to_string());
        command
    };
    let scratch = TempDir::new().map_err(|error| error.to_string())?;
    let printed = processes::run((0..cluster.ranks).map(rank).collect(), LIMIT, scratch.path())?;
    Ok(format!("{}: {}\n\n{printed}", cluster.name, cluster.summary))
}
