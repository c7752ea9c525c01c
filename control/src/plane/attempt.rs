//! One end's attempt to reach a peer: over its direct paths, and through relays if those do not work.
//!
//! An attempt never gives up by itself. It reports how it is faring, and its owner cancels it.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringway_base::timer::{sleep, sleep_until, timeout};
use ringway_base::{Fault, FaultKind, clock, os};

use super::relay_search::RelaySearch;
use super::task::{Context, Hop, Setback};
use crate::dial::{Dialler, Proven, Purpose, Race};

/// How long our own dials have before the other end is asked to try too. It is asked again at doubling intervals.
const DIAL_BACK_AFTER: Duration = Duration::from_millis(300);
const LONGEST_DIAL_BACK: Duration = Duration::from_secs(5);
/// How long the direct paths of both ends have before relays are tried: in a repair, for a pair's first connection,
/// and while the peer's host takes connections, so that the peer is probably just paused.
const RELAY_REPAIR_AFTER: Duration = Duration::from_millis(1000);
const RELAY_FIRST_AFTER: Duration = Duration::from_secs(4);
const RELAY_PAUSED_AFTER: Duration = Duration::from_secs(10);
const LONGEST_RELAY_PAUSE: Duration = Duration::from_secs(3600);
/// How long start-up waits for a neighbour that is out of reach, and not merely paused.
const START_UP_PATIENCE: Duration = Duration::from_secs(12);
/// How long the lower rank has to choose a proven connection, before another is dialled. It doubles each time.
const CHOICE_TIMEOUT: Duration = Duration::from_secs(3);
/// How often the dials' progress is looked at.
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// How often an attempt that is overdue, or cannot begin, says so again.
const REPEAT_AFTER: Duration = Duration::from_secs(2);
/// How long a hop of a relayed connection may take.
const HOP_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Attempt {
    pub(super) context: Context,
    pub(super) peer: u32,
    pub(super) purpose: Purpose,
    /// A hop of the last connection's relays that is known not to work.
    pub(super) failed_hop: Option<Hop>,
}

impl Attempt {
    pub(super) async fn run(self, delay: Duration) {
        if !delay.is_zero() {
            sleep(delay).await;
        }
        let Self { context, peer, purpose, .. } = &self;
        let Dialler { me, roster, .. } = &*context.dialler;
        while let Err(fault) = os::reserve_descriptors(8) {
            let text = format!("{} cannot connect to rank {peer}: {fault}", roster.name(*me));
            self.report(Setback::Exhausted(Fault::new(fault.kind, text).blaming(*me))).await;
            sleep(REPEAT_AFTER).await;
        }
        let race = Race::new(&context.dialler, *peer, *purpose);
        let search = RelaySearch::new(context, *peer, *purpose, self.failed_hop);
        let refused = AtomicBool::new(false);
        let dial = async {
            let mut patience = CHOICE_TIMEOUT;
            loop {
                context.proven(self.dial(&race, &search, &refused).await).await;
                sleep(patience).await;
                patience = patience.saturating_mul(2);
            }
        };
        tokio::select! {
            biased;
            () = dial => {}
            _ = self.report_setbacks(&race, &search, &refused) => {}
        }
    }

    async fn dial(
        &self,
        race: &Race<'_>,
        search: &RelaySearch<'_>,
        refused: &AtomicBool,
    ) -> Proven {
        if !self.is_direct() {
            return search.run().await;
        }
        let relayed = async {
            if matches!(self.purpose, Purpose::Hop(_)) || self.context.dialler.is_local(self.peer) {
                return pending().await;
            }
            sleep(if self.purpose.is_first() { RELAY_FIRST_AFTER } else { RELAY_REPAIR_AFTER })
                .await;
            // A paused peer accepts nothing, so each try adds to its backlog. The tries therefore become rarer.
            let mut pause = RELAY_PAUSED_AFTER;
            loop {
                let until = clock::now() + pause;
                while race.is_greeting() && clock::now() < until {
                    sleep(LOOK_EVERY).await;
                }
                let mut search = pin!(search.run());
                loop {
                    match timeout(RELAY_PAUSED_AFTER, &mut search).await {
                        Ok(proven) => return proven,
                        Err(_) if race.is_greeting() => break,
                        Err(_) => {}
                    }
                }
                pause = (2 * pause).min(LONGEST_RELAY_PAUSE);
            }
        };
        tokio::select! {
            biased;
            proven = race.run(|| refused.store(true, Relaxed)) => proven,
            proven = relayed => {
                race.fail_paths();
                proven
            }
        }
    }

    async fn report_setbacks(
        &self,
        race: &Race<'_>,
        search: &RelaySearch<'_>,
        refused: &AtomicBool,
    ) -> Infallible {
        let (began, is_direct) = (clock::now(), self.is_direct());
        let Dialler { me, roster, .. } = &*self.context.dialler;
        let is_forwarded = !roster.member(*me).advertised.is_empty();
        let patience = || match self.purpose {
            Purpose::Hop(_) => Some(HOP_TIMEOUT),
            Purpose::Control(0) if !race.is_greeting() => Some(START_UP_PATIENCE),
            _ => self.context.patience,
        };
        let (mut dial_back, mut interval) = (began + DIAL_BACK_AFTER, DIAL_BACK_AFTER);
        let (mut has_failed, mut quiet_until) = (false, began);
        let failures =
            || [if is_direct { race.failures() } else { Vec::new() }, search.failures()].concat();
        // Most attempts succeed before the first look.
        let mut look = began + LOOK_EVERY / 5;
        loop {
            sleep_until(look).await;
            let now = clock::now();
            look = now + LOOK_EVERY;
            // A peer behind NAT can only dial in. If it has not done so when asked, that counts as a refusal,
            // unless it has to come through this rank's proxy.
            let is_unanswered = is_direct
                && !is_forwarded
                && !race.has_proven_candidate()
                && now >= began + 2 * DIAL_BACK_AFTER;
            if refused.swap(false, Relaxed) || is_unanswered {
                self.report(Setback::Refused).await;
            }
            if now >= dial_back {
                interval = (2 * interval).min(LONGEST_DIAL_BACK);
                dial_back = now + interval;
                self.report(Setback::Slow).await;
            }
            if !has_failed && if is_direct { race.has_failed() } else { search.has_failed() } {
                has_failed = true;
                self.report(Setback::Failed(failures())).await;
            }
            if now < quiet_until {
                continue;
            } else if !is_direct && search.has_no_route() {
                quiet_until = now + REPEAT_AFTER;
                self.report(Setback::NoRoute(self.missing_relay())).await;
            } else if patience().is_some_and(|patience| now - began >= patience) {
                quiet_until = now + REPEAT_AFTER;
                self.report(Setback::Overdue(failures())).await;
            }
        }
    }

    /// Whether probing found a path between the two hosts. Before it has finished, any pair may have one.
    fn is_direct(&self) -> bool {
        matches!(self.purpose, Purpose::Hop(_)) || self.context.dialler.is_direct(self.peer)
    }

    /// The fault of a pair whose every chain of relays has lost a rank.
    fn missing_relay(&self) -> Fault {
        let (Dialler { me, roster, topology, .. }, peer) = (&*self.context.dialler, self.peer);
        let chain =
            topology.get().map(|t| t.relays(*me, peer, roster, |_| true)).unwrap_or_default();
        let gone = self.context.gone.lock();
        let fault = Fault::new(FaultKind::Network, self.context.no_path(peer)).blaming(peer);
        match chain.iter().find_map(|relay| gone.get_key_value(relay)) {
            Some((_, Some(death))) => {
                death.clone().note(format_args!("it was relaying between ranks {me} and {peer}"))
            }
            Some((&relay, None)) => {
                fault.note(format_args!("their relay, {}, has left", roster.name(relay)))
            }
            None => fault,
        }
    }

    async fn report(&self, setback: Setback) {
        self.context.setback(self.peer, self.purpose, setback).await;
    }
}
