//! Well-formed messages for the fuzz target to start from. By chance it would seldom find one.

use ringway_base::{Fault, FaultKind, codec};
use ringway_control::handshake::VERSION;

use super::message::{Attempt, Batch, Body, Identity, JoinRequest, Message, Reply, StoredPassed};

/// A value that `key` might hold, from or for `rank` of `size`. `kind` selects the type of message.
pub fn message(key: &str, kind: u8, rank: u32, size: u32, text: &str) -> Vec<u8> {
    let (who, fault) = (Identity::here(rank), Fault::new(FaultKind::Config, text));
    if key.ends_with("/call") {
        return codec::encode(&(
            VERSION,
            Attempt { id: [0; 16], coordinator: who, job: Default::default() },
        ));
    }
    if !key.contains("/slot/") {
        return codec::encode(&match kind % 3 {
            0 => Reply::Passed(StoredPassed {
                secret: text.into(),
                short_result: (kind >= 128).then(Vec::new),
            }),
            1 => Reply::Failed(fault),
            _ => Reply::Missing(text.into()),
        });
    }
    let (round, agreed) = (u32::from(kind / 8), vec![("a".into(), text.into())]);
    let secret_request = Vec::from(&text.as_bytes()[..text.len() * usize::from(kind >= 64)]);
    let body = match kind % 8 {
        0 => Body::Join(JoinRequest { who, size, agreed, offer: Ok(Vec::new()), secret_request }),
        1 => Body::Join(JoinRequest { who, size, agreed, offer: Err(fault), secret_request }),
        2 => Body::Offer(Ok(text.into())),
        3 => Body::Offer(Err(fault)),
        4 => Body::WhoIsMissing { round },
        5 => Body::TimedOut { round, waited_millis: u64::MAX },
        6 if round % 2 == 0 => Body::Leave,
        6 => Body::Died,
        _ => Body::DuplicateRankZero(who),
    };
    let messages = vec![Message { from: [rank as u8; 16], body }];
    codec::encode(&Batch { sender: [rank as u8 & !(kind >> 7); 16], messages })
}
