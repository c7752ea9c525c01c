//! Dialling the path of a probe, just as it is dialled and proven for a link.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{self, Either};
use ringway_base::timer::{sleep, timeout};
use ringway_control::dial::{DialLimits, Dialler, Progress, Proven, Purpose, Stage};
use ringway_control::path::{Candidate, DialError};

use crate::cluster::{Probe, Socket};

/// Enough time to lose the first packet, and for an answer from a rank that is serving a hundred others.
const LIMITS: DialLimits = DialLimits::new(Duration::from_millis(2500), Duration::from_secs(10));
/// A tied socket's head start over an untied one.
const UNTIED_AFTER: Duration = Duration::from_millis(250);
/// How long full-size packets may take once small ones have been answered.
const STALL: Duration = Duration::from_secs(3);

/// Dials and proves a path, in packets of at most `mss_bytes`.
pub(super) async fn dial(
    dialler: &Dialler,
    probe: Probe,
    mss_bytes: Option<u32>,
) -> Result<Proven, DialError> {
    let (Probe { peer, ends: (from, to), .. }, roster) = (probe, &dialler.roster);
    let target = SocketAddr::new(roster.host(peer).endpoints[to].ip, roster.member(peer).port);
    let routed = dialler.endpoints()[from].subnet().contains(&target.ip())
        || dialler.sources(target).contains(&Some(from));
    let (progress, limits) =
        (Progress::default(), DialLimits { mss_bytes, hedged: true, ..LIMITS });
    let attempt = async |is_untied| {
        let candidate = Candidate { from: routed.then_some(from), to: Some(to), target, is_untied };
        dialler.dial(peer, Purpose::Probe, &candidate, limits, &progress).await
    };
    // As in a job, an ordinary socket stands in where a tied one does not connect.
    let either = async {
        if probe.socket != Socket::Either {
            return attempt(probe.socket == Socket::Untied).await;
        }
        let mut tied = pin!(attempt(false));
        let early = timeout(UNTIED_AFTER, &mut tied).await.ok();
        let has_connected = progress.get() != Stage::Connecting;
        match early {
            early if has_connected || !dialler.endpoints()[from].may_untie() => match early {
                Some(outcome) => outcome,
                None => tied.await,
            },
            Some(failure) => attempt(true).await.or(failure),
            None => future::select_ok([Either::Left(tied), Either::Right(pin!(attempt(true)))])
                .await
                .map(|won| won.0),
        }
    };
    let stalled = async {
        while progress.get() != Stage::Proving {
            sleep(STALL / 10).await;
        }
        sleep(STALL).await;
    };
    tokio::select! {
        biased;
        outcome = either => outcome,
        () = stalled => Err(DialError::LargePacketsStall),
    }
}
