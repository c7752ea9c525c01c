//! Probing the paths between hosts at start-up. The first rank of each host dials the first ranks of other hosts.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, FuturesUnordered};
use ringway_base::timer::sleep_until;
use ringway_base::{Fault, clock, codec, os};
use ringway_transport::interface::{Endpoint, MAX_ENDPOINTS};

use crate::dial::{DialLimits, Dialler, Progress, Proven, Purpose, Stage};
use crate::path::{Candidate, DialError};
use crate::reactor::Reactor;
use crate::sets::Sets;
use crate::topology::{Probe, Topology};

/// About how many probes a host has open at once.
const MAX_OPEN: usize = 256;
/// The most failures that a host reports in a round, and the most successes that it reports for one pair.
const MAX_FAILURES: usize = 256;
const MAX_SUCCESSES: usize = 40;
/// How long a pair's other candidates get once one has worked. A dead network delays start-up by this much.
const STRAGGLERS: Duration = Duration::from_millis(250);
/// A tied candidate's head start over its untied twin.
const TIED_HEAD_START: Duration = Duration::from_millis(50);
/// How long to wait for a pair while no candidate has worked: enough for one lost packet.
const SILENCE: Duration = Duration::from_millis(1400);
/// The longer wait of the last round, when the job cannot start unless more paths are found.
const LAST_SILENCE: Duration = Duration::from_millis(3500);
/// How long to wait for a candidate that accepted the connection, since its rank may only be busy.
const BUSY: Duration = Duration::from_secs(20);

/// Makes this rank's probes of the next round, and returns its report for
/// [`TopologyBuilder`](crate::topology::TopologyBuilder).
pub fn probe_round(
    reactor: &Reactor,
    dialler: &Arc<Dialler>,
    so_far: &Topology,
) -> Result<Vec<u8>, Fault> {
    let Dialler { me, roster, .. } = &**dialler;
    let host = roster.member(*me).host;
    let mut plan = Vec::new();
    if roster.ranks_on(host).next() == Some(*me) {
        let first_rank = |host| roster.ranks_on(host).next();
        let peers = so_far.targets(host, roster).into_iter().filter_map(first_rank);
        plan.extend(peers.map(|peer| (peer, dialler.candidates(peer))));
    }
    let tied = |candidates: &[Candidate]| candidates.iter().filter(|one| !one.is_untied).count();
    let widest = plan.iter().map(|(_, candidates)| tied(candidates)).max().unwrap_or(0).max(1);
    let at_once = plan.len().min(MAX_OPEN / widest).max(1);
    // Other hosts may open as many connections to this one.
    os::reserve_descriptors(2 * (at_once * widest) as u64)?;
    let is_last_chance = so_far.is_split() && so_far.rounds_left() == 1;
    let silence = if is_last_chance { LAST_SILENCE } else { SILENCE };
    let dialler = Arc::clone(dialler);
    let probes: Vec<Vec<Probe>> = reactor.run(async move {
        let pairs =
            plan.into_iter().map(|(peer, ways)| probe(Arc::clone(&dialler), peer, ways, silence));
        let pairs: Vec<_> = pairs.collect();
        stream::iter(pairs).buffer_unordered(at_once).collect().await
    });
    // Always report a pair's first probe, so that rank 0 knows that the pair was tried.
    let mut spare = MAX_FAILURES;
    let mut affordable = || spare.checked_sub(1).map(|left| spare = left).is_some();
    let all = probes.into_iter().flat_map(|pair| pair.into_iter().enumerate());
    let kept = all.filter(|(index, probe)| *index == 0 || probe.failure.is_none() || affordable());
    Ok(codec::encode(&kept.map(|(_, probe)| probe).collect::<Vec<_>>()))
}

/// Tries all of a pair's tied candidates at once, and an untied one where neither of its ends has a tied path.
async fn probe(
    dialler: Arc<Dialler>,
    peer: u32,
    candidates: Vec<Candidate>,
    silence: Duration,
) -> Vec<Probe> {
    let progress: Vec<_> = candidates.iter().map(|_| Progress::default()).collect();
    let dial = async |index: usize| {
        let (candidate, limits) = (&candidates[index], DialLimits::new(BUSY, BUSY));
        let outcome = dialler.dial(peer, Purpose::Probe, candidate, limits, &progress[index]).await;
        let far = candidate.to.map(|to| &dialler.roster.host(peer).endpoints[to]);
        let must_be_tied = !candidate.is_untied && far.is_some_and(Endpoint::may_untie);
        let check = |proven: Proven| match must_be_tied && !proven.is_tied_there {
            true => Err(DialError::OtherInterface),
            false => Ok(()),
        };
        (index, outcome.and_then(check))
    };
    let all = 0..candidates.len();
    let (mut waiting, tied): (Vec<_>, Vec<_>) = all.clone().partition(|&i| candidates[i].is_untied);
    let mut outcomes = vec![None; candidates.len()];
    let mut running = FuturesUnordered::from_iter(tied.iter().copied().map(&dial));
    let (started, mut first_success) = (clock::now(), None::<Duration>);
    loop {
        let works = |index: &usize| outcomes[*index] == Some(Ok(()));
        let is_needed = |index: usize| {
            let Candidate { from, to, is_untied, .. } = candidates[index];
            let mut paths = tied.iter().copied().filter(works).map(|other| &candidates[other]);
            !is_untied || !paths.any(|path| path.from == from || (path.to == to && to.is_some()))
        };
        let is_due = |index: &mut usize| {
            let wanted = Candidate { is_untied: false, ..candidates[*index] };
            let has_stalled = |&twin: &usize| match &outcomes[twin] {
                Some(outcome) => *outcome != Err(DialError::OwnAddress),
                None => progress[twin].get() == Stage::Connecting,
            };
            is_needed(*index)
                && clock::since(started) >= TIED_HEAD_START
                && tied.iter().filter(|&&twin| candidates[twin] == wanted).all(has_stalled)
        };
        running.extend(waiting.extract_if(.., is_due).map(&dial));
        let preference = |index: usize| dialler.preference(peer, &candidates[index]);
        let best = all.clone().filter(works).map(preference).min();
        let allowance = |index: usize| match (first_success, progress[index].get()) {
            _ if waiting.contains(&index) => TIED_HEAD_START,
            // One lost packet should not cost the job an interface that the user asked for first.
            (Some(took), _) if Some(preference(index)) < best => SILENCE.max(3 * took),
            (Some(took), Stage::Connecting) => took + STRAGGLERS,
            // On an overloaded host, the other candidates will be as slow as the first success was.
            (Some(took), _) => took + STRAGGLERS.max(2 * took),
            (None, Stage::Connecting) => silence,
            (None, Stage::Proving) => 2 * silence,
            (None, Stage::Greeting) => BUSY,
        };
        let open = all.clone().filter(|&index| outcomes[index].is_none() && is_needed(index));
        let Some(longest) = open.map(allowance).max() else { break };
        let now = clock::now();
        if now >= started + longest {
            break;
        }
        tokio::select! {
            biased;
            Some((index, outcome)) = running.next() => {
                if outcome.is_ok() {
                    first_success.get_or_insert(clock::since(started));
                }
                outcomes[index] = Some(outcome);
            }
            // A stage may change meanwhile, and its allowance with it.
            () = sleep_until((started + longest).min(now + TIED_HEAD_START)) => {}
        }
    }
    drop(running);
    let host = dialler.roster.member(peer).host;
    let conclude = |(index, outcome): (usize, Option<Result<(), DialError>>)| {
        let failure = outcome.map_or_else(|| Some(progress[index].timeout_error()), Result::err);
        Probe { host, candidate: candidates[index], failure: failure.map(DialError::sanitized) }
    };
    informative(outcomes.into_iter().enumerate().map(conclude).collect())
}

/// Leaves out the probes of a pair that say nothing new: an untied one that failed as its twin did, and a success
/// between endpoints that other successes have joined already.
fn informative(mut probes: Vec<Probe>) -> Vec<Probe> {
    const PLACES: usize = MAX_ENDPOINTS + 1;
    let (mut joined, mut successes) = ([(); 2].map(|()| Sets::new(2 * PLACES)), 0);
    probes.retain(
        |&Probe { candidate: Candidate { from, to, is_untied, .. }, ref failure, .. }| {
            if failure.is_some() {
                return !is_untied;
            }
            let [from, to] = [from, to].map(|end| end.unwrap_or(MAX_ENDPOINTS));
            let is_new = joined[usize::from(is_untied)].join(from, PLACES + to);
            successes += usize::from(is_new);
            is_new && successes <= MAX_SUCCESSES
        },
    );
    probes
}

#[test]
fn a_report_on_many_interfaces_of_one_switch_names_each_and_stays_short() {
    let success = |(from, to)| {
        let candidate = Candidate {
            from: Some(from),
            to: Some(to),
            target: ([10, 0, 0, 1], 1).into(),
            is_untied: false,
        };
        Probe { host: 1, candidate, failure: None }
    };
    let kept = informative(
        (0..16).flat_map(|from| (0..16).map(move |to| (from, to))).map(success).collect(),
    );
    assert_eq!(kept.len(), 31);
    for end in (0..16).map(Some) {
        assert!(
            kept.iter().any(|one| one.candidate.from == end)
                && kept.iter().any(|one| one.candidate.to == end)
        );
    }
}
