//! What is measured, and in what order. Each step depends only on the evidence so far, which all ranks have alike.
//!
//! Short tests of all paths come first. Whatever they make look abnormal is then tested again for longer, so that a
//! passing disturbance accuses nobody.

use std::time::Duration;

use ringway_base::Fault;

use crate::analysis::load::Load;
use crate::analysis::loss;
use crate::analysis::speed::Speeds;
use crate::cluster::Cluster;
use crate::evidence::{Evidence, Pair, Trial};

/// The least and the most time that a path is first tested for, and the time that all rounds of that test share.
const LOSS_WINDOWS: [Duration; 3] =
    [Duration::from_millis(8), Duration::from_millis(50), Duration::from_secs(3)];
const TIMING_WINDOWS: [Duration; 3] =
    [Duration::from_millis(45), Duration::from_millis(180), Duration::from_secs(12)];
const LOAD_WINDOWS: [Duration; 3] =
    [Duration::from_millis(120), Duration::from_millis(210), Duration::from_secs(12)];
/// How long a path is tested for when it is tested again.
const LONG_WINDOW: Duration = Duration::from_millis(360);
/// The most rounds on each network in which loss is counted again.
const MAX_RECOUNTS: usize = 16;
/// How often the paths to time alone are chosen. Each result may cast doubt on another path.
const RETIMING_PASSES: usize = 6;
/// The same for paths that are slow by themselves.
const PATH_PASSES: usize = 4;

/// Pairs that are tested together, and the index of their network.
pub type Round = (usize, Vec<Pair>);

/// A test of a path that works.
#[derive(Clone, Copy, Debug)]
pub enum Test {
    /// Counting lost packets.
    Loss,
    /// Timing a transfer.
    Timing(Trial),
}

/// The means to measure. When a call returns, the evidence has the results of all ranks.
pub trait Measure {
    /// The results so far.
    fn evidence(&mut self) -> &mut Evidence;

    /// Whether the ranks that make the hosts' probes are all still there.
    fn has_all_ranks(&self) -> bool;

    /// Probes all paths of `networks`.
    fn probe(&mut self, networks: &[usize]) -> Result<(), Fault>;

    /// Asks the hosts which of their interfaces have lost their carriers meanwhile.
    fn check_carriers(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    /// Goes through the rounds in turn, each of which lasts about `window`.
    fn test(&mut self, test: Test, window: Duration, rounds: Vec<Round>) -> Result<(), Fault>;
}

/// Measures the cluster.
pub fn run(cluster: &Cluster, ranks: &mut impl Measure) -> Result<(), Fault> {
    let (verbs, tcp): (Vec<_>, Vec<_>) =
        (0..cluster.networks()).partition(|&network| cluster.is_verbs(network));
    ranks.probe(&tcp)?;
    for networks in cluster.shared_subnets() {
        ranks.evidence().resolve_shared_subnet(&networks);
    }
    // Verbs connections are set up over TCP.
    if !verbs.is_empty() {
        ranks.probe(&verbs)?;
    }
    let mut steps = Steps { cluster, ranks };
    steps.count_loss()?;
    steps.time_all()?;
    steps.retime(RETIMING_PASSES, |speeds| speeds.doubts_of_hosts())?;
    steps.retime(PATH_PASSES, |speeds| speeds.doubts_of_paths(|_| false))?;
    steps.load()?;
    ranks.check_carriers()
}

struct Steps<'a, M> {
    cluster: &'a Cluster,
    ranks: &'a mut M,
}

impl<M: Measure> Steps<'_, M> {
    fn count_loss(&mut self) -> Result<(), Fault> {
        let cluster = self.cluster;
        let all = self.plan(|evidence, network| match cluster.is_verbs(network) {
            true => Vec::new(),
            false => cluster.rounds(evidence.working(network)),
        });
        self.ranks.test(Test::Loss, window(LOSS_WINDOWS, &all), all)?;
        for _ in 0..2 {
            let doubts = self.plan(|evidence, network| {
                cluster
                    .rounds(loss::doubts(cluster, evidence, network))
                    .into_iter()
                    .take(MAX_RECOUNTS)
                    .collect()
            });
            self.ranks.test(Test::Loss, LONG_WINDOW, doubts)?;
        }
        Ok(())
    }

    fn time_all(&mut self) -> Result<(), Fault> {
        let (cluster, paired) = (self.cluster, Test::Timing(Trial::Paired));
        let all = self.plan(|evidence, network| cluster.rounds(evidence.working(network)));
        self.ranks.test(paired, window(TIMING_WINDOWS, &all), all)?;
        // The timings of a missing rank are lost through no fault of the paths.
        if self.ranks.has_all_ranks() {
            let untimed = self.plan(|evidence, network| cluster.rounds(evidence.untimed(network)));
            self.ranks.test(paired, TIMING_WINDOWS[0], untimed)?;
        }
        if self.ranks.has_all_ranks() && !self.ranks.evidence().cut_short {
            self.ranks.evidence().fail_untimed();
        }
        Ok(())
    }

    fn retime(
        &mut self,
        passes: usize,
        doubts: impl Fn(&Speeds<'_>) -> Vec<Pair>,
    ) -> Result<(), Fault> {
        let cluster = self.cluster;
        for _ in 0..passes {
            let rounds = self.plan(|evidence, network| {
                doubts(&Speeds::new(cluster, evidence, network))
                    .into_iter()
                    .map(|pair| vec![pair])
                    .collect()
            });
            self.ranks.test(Test::Timing(Trial::Alone), LONG_WINDOW, rounds)?;
        }
        Ok(())
    }

    fn load(&mut self) -> Result<(), Fault> {
        let cluster = self.cluster;
        for trial in [Trial::Loaded, Trial::AcrossRacks, Trial::WithinRacks, Trial::Reloaded] {
            let rounds = self.plan(|evidence, network| {
                Load::new(&Speeds::new(cluster, evidence, network)).rounds(trial)
            });
            let window = if trial == Trial::Loaded {
                window(LOAD_WINDOWS, &rounds)
            } else {
                2 * LONG_WINDOW
            };
            self.ranks.test(Test::Timing(trial), window, rounds)?;
        }
        self.retime(PATH_PASSES, |speeds| {
            let load = Load::new(speeds);
            speeds.doubts_of_paths(|pair| load.explains(pair))
        })
    }

    /// The rounds that `of` gives for each network.
    fn plan(&mut self, of: impl Fn(&Evidence, usize) -> Vec<Vec<Pair>>) -> Vec<Round> {
        let evidence = &*self.ranks.evidence();
        let labelled =
            |network| of(evidence, network).into_iter().map(move |round| (network, round));
        (0..self.cluster.networks()).flat_map(labelled).collect()
    }
}

fn window([least, most, budget]: [Duration; 3], rounds: &[Round]) -> Duration {
    (budget / rounds.len().max(1) as u32).clamp(least, most)
}
