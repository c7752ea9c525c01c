//! The kinds of link that this rank offers.

use std::sync::Arc;

use ringway_base::{Fault, FaultKind, Log, os};
use ringway_control::encryption::Policy;
use ringway_control::roster::Media;
use ringway_transport::verbs::{Adapters, Unavailable};

use crate::Transport;
use crate::settings::Settings;

/// Returns the transports that this rank offers, and its RDMA devices. Fails if the user allows only transports that
/// this host lacks.
pub(super) fn offer(
    settings: &Settings,
    loopback_only: bool,
    log: &Log,
) -> Result<(Media, Option<Arc<Adapters>>), Fault> {
    let allows = |kind| settings.transports.contains(&kind);
    let (shm, tcp) = (allows(Transport::Shm), allows(Transport::Tcp));
    let media = |verbs| Media { shm, verbs, tcp, streams: settings.streams };
    let not_tried = |lack: Unavailable| Err((lack, lack.to_string()));
    let opened = if !allows(Transport::Verbs) {
        not_tried(Unavailable::NotAllowed)
    } else if settings.encryption == Policy::Always {
        not_tried(Unavailable::Encrypted)
    } else if loopback_only && (tcp || shm) {
        not_tried(Unavailable::LoopbackJob)
    } else {
        Adapters::open(&settings.adapters, &settings.interfaces)
    };
    let (lack, why) = match opened {
        Ok(adapters) => return Ok((media(Ok(adapters.mbps())), Some(Arc::new(adapters)))),
        Err(refusal) => refusal,
    };
    let host = os::host_name();
    match lack {
        Unavailable::NotAllowed | Unavailable::LoopbackJob => {}
        _ if !tcp && !shm => {
            let text = format!("RINGWAY_TRANSPORT asks for verbs, but on {host} {why}");
            return Err(Fault::new(FaultKind::Config, text).note("see `ringway interfaces`"));
        }
        Unavailable::Encrypted => {}
        Unavailable::LockedMemory => log.warn_once(
            ("verbs", "locked memory"),
            format_args!("using TCP instead of verbs: on {host} {why}"),
        ),
        _ if settings.adapters.is_explicit() => log.warn_once(
            ("verbs", "adapters"),
            format_args!("RINGWAY_HCA is set, but on {host} {why}"),
        ),
        Unavailable::Port if settings.adapters.is_narrowed_by_nccl() => log.warn_once(
            ("verbs", "adapters"),
            format_args!("using TCP instead of verbs: with NCCL's settings, on {host} {why}"),
        ),
        Unavailable::Library | Unavailable::Driver | Unavailable::Port => {
            log.info(format_args!("no verbs: {why}"))
        }
        Unavailable::Device => {}
    }
    Ok((media(Err(lack)), None))
}
