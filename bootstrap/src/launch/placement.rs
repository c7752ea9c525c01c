//! Which host a launcher has given each rank, so that a rank that never arrives can be named by its host.

use std::collections::BTreeSet;

use ringway_base::{MAX_WORLD, text};

use super::claim::hint;
use super::host_list;
use crate::variables::Variables;

/// The most hosts that a message names.
const MAX_NAMED: usize = 8;

/// The hosts in order, each with its number of consecutive ranks. It is empty if the launcher does not say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement(Vec<(String, u32)>);

impl Placement {
    /// The variable in which `ringway run --hosts` gives it, as `node1:4,node2:4`.
    pub const VARIABLE: &str = "RINGWAY_PLACEMENT";

    /// The placement of the job in which this process is `rank` of `size`.
    pub(super) fn read(variables: &Variables, rank: u32, size: u32) -> Self {
        let has_all = |placement: &Self| {
            placement.0.iter().map(|(_, count)| u64::from(*count)).sum::<u64>() == u64::from(size)
        };
        Self::of_ringway(variables)
            .or_else(|| Self::of_slurm(variables, rank))
            .filter(has_all)
            .unwrap_or_default()
    }

    /// `ranks 2-3 (on node2)`. The ranks must ascend.
    pub fn name(&self, ranks: impl IntoIterator<Item = u32>) -> String {
        let ranks = Vec::from_iter(ranks);
        let hosts = BTreeSet::from_iter(ranks.iter().filter_map(|&rank| self.index_of(rank)));
        let shown =
            hosts.iter().take(MAX_NAMED).map(|&index| text::printable(&self.0[index].0, 100));
        let more = (hosts.len() > MAX_NAMED).then(|| format!("{} more", hosts.len() - MAX_NAMED));
        match Vec::from_iter(shown.chain(more)) {
            names if names.is_empty() => text::ranks(ranks),
            names => format!("{} (on {})", text::ranks(ranks), text::list(&names)),
        }
    }

    fn index_of(&self, mut rank: u32) -> Option<usize> {
        self.0
            .iter()
            .position(|(_, count)| rank.checked_sub(*count).map(|rest| rank = rest).is_none())
    }

    fn of_ringway(variables: &Variables) -> Option<Self> {
        let host = |item: &str| {
            let (name, count) = item.rsplit_once(':')?;
            Some((name.to_owned(), count.parse().ok()?))
        };
        variables.text(Self::VARIABLE).ok()??.split(',').map(host).collect::<Option<_>>().map(Self)
    }

    /// Slurm writes the counts as `4(x3),2`. They say where a rank is only if the ranks are dealt in blocks.
    fn of_slurm(variables: &Variables, rank: u32) -> Option<Self> {
        let text = |name| variables.text(name).ok().flatten();
        let hosts = host_list::expand(&text("SLURM_STEP_NODELIST")?, MAX_WORLD as usize)?;
        let mut counts = Vec::new();
        for item in text("SLURM_STEP_TASKS_PER_NODE")?.split(',') {
            let (count, times) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
            let times = times.parse::<usize>().ok()?.min(hosts.len() - counts.len());
            counts.extend(std::iter::repeat_n(count.parse::<u32>().ok()?, times));
        }
        let distribution = text("SLURM_DISTRIBUTION").unwrap_or("block".into());
        let is_in_blocks = distribution.starts_with(['b', '*'])
            || (distribution.starts_with("cyclic") && counts.iter().all(|&count| count == 1));
        let placement = Self(hosts.into_iter().zip(counts).collect());
        let fits_this_rank = hint(variables, "SLURM_PROCID") == Some(rank as usize)
            && placement.index_of(rank) == hint(variables, "SLURM_NODEID");
        (is_in_blocks && fits_this_rank && text("SLURM_HET_SIZE").is_none()).then_some(placement)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_named_by_its_host_only_where_that_is_certain() {
        let name = |extra: &[(&'static str, &'static str)], size| {
            let step = [
                ("SLURM_STEP_NODELIST", "gpu[08-10]"),
                ("SLURM_STEP_TASKS_PER_NODE", "2(x2),1"),
                ("SLURM_PROCID", "2"),
                ("SLURM_NODEID", "1"),
            ];
            let variables = Variables::from_pairs(step.iter().chain(extra).copied());
            Placement::read(&variables, 2, size).name([1, 4])
        };
        assert_eq!(name(&[], 5), "ranks 1 and 4 (on gpu08 and gpu10)");
        assert_eq!(
            name(&[(Placement::VARIABLE, "a:1,fd00::1:4")], 5),
            "ranks 1 and 4 (on fd00::1)"
        );
        for unsure in [
            name(&[], 6),
            name(&[("SLURM_DISTRIBUTION", "cyclic")], 5),
            name(&[("SLURM_NODEID", "2")], 5),
        ] {
            assert_eq!(unsure, "ranks 1 and 4");
        }
    }
}
