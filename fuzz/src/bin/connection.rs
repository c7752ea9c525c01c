//! What a connection carries apart from frames: its handshake, and then control messages.

#![no_main]

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libfuzzer_sys::fuzz_target;
use ringway_base::{Fault, codec};
use ringway_control::Roster;
use ringway_control::claim::{Claim, JobName, Process};
use ringway_control::handshake;
use ringway_control::hello::ClientHello;
use ringway_control::key::Key;
use ringway_control::plane::{Event, FailureDetector, Message, Output};
use ringway_control::roster::{Host, Member};
use ringway_fuzz::{Input, assert_printable, block_on};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex, join, split};
use tokio::time::timeout;

/// A greeting, the longest handshake message that rustls takes, and a record beyond it.
const MAX_READ_BYTES: usize = 26 + (96 << 10);
/// A greeting, and the listener's part of the TLS handshake.
const MAX_WRITTEN_BYTES: usize = 1 << 10;

fuzz_target!(|bytes: &[u8]| {
    let (mut input, key) = (Input(bytes), Key::new(Some("secret")));
    match input.below(3) {
        0 => block_on(unauthenticated(input.0, &key)),
        1 => block_on(tampering(&mut input, &key)),
        _ => neighbour(&mut input),
    }
});

/// Bytes that were written without the token pass at neither end, and cost little.
async fn unauthenticated(bytes: &[u8], key: &Key) {
    let endless = || bytes.chain(tokio::io::repeat(0)).take(u64::MAX);
    let mut stream = join(endless(), Vec::new());
    assert_printable(handshake::accept(&mut stream, key).await.map(drop).unwrap_err());
    assert!(u64::MAX - stream.reader().limit() <= MAX_READ_BYTES as u64);
    assert!(stream.writer().len() <= MAX_WRITTEN_BYTES);

    let (stream, keys) = (join(bytes, Vec::new()), [key.clone()]);
    assert_printable(
        handshake::dial::<_, Vec<u8>>(stream, &keys, &ClientHello::Status)
            .await
            .map(drop)
            .unwrap_err(),
    );
}

/// With bits flipped on the way, each end hears just what the other said, or fails.
async fn tampering(input: &mut Input<'_>, key: &Key) {
    let [hello, answer, there, back] = [(); 4].map(|()| input.chunk().to_vec());
    let ((mut dialler, near), (mut listener, far)) = (duplex(4096), duplex(4096));
    let (near, far) = (split(near), split(far));
    let (job, process) = (
        JobName::default(),
        Process { host: String::from_utf8_lossy(&hello).into(), ..Process::default() },
    );
    let hello =
        ClientHello::Claim(Claim { job, rank: 0, size: 1, process, nonce: [0; 16], ticket: None });
    let dial = async {
        let heard =
            handshake::dial::<_, Vec<u8>>(&mut dialler, std::slice::from_ref(key), &hello).await;
        heard.map(|(_, heard)| assert_eq!(heard, answer))
    };
    let accept = async {
        let (mut stream, heard, session) = handshake::accept(&mut listener, key).await?;
        assert_eq!(codec::encode(&heard), codec::encode(&hello));
        Ok(session.answer(&mut stream, &answer).await?)
    };
    let outcome = tokio::select! {
        biased;
        outcome = timeout(Duration::from_secs(1), async { tokio::try_join!(dial, accept) }) => outcome,
        () = flip(near.0, far.1, &there) => unreachable!(),
        () = flip(far.0, near.1, &back) => unreachable!(),
    };
    let untouched = there.iter().chain(&back).all(|&bits| bits == 0);
    assert!(!untouched || matches!(outcome, Ok(Ok(_))), "{outcome:?}");
}

async fn flip(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, mask: &[u8]) {
    let (mut mask, mut buffer) = (mask.iter(), [0; 1024]);
    loop {
        let len = from.read(&mut buffer).await.unwrap();
        buffer[..len].iter_mut().zip(&mut mask).for_each(|(byte, bits)| *byte ^= bits);
        to.write_all(&buffer[..len]).await.unwrap();
    }
}

/// Whatever neighbours say and however their connections end, the engine hears only of ranks within the world, and
/// of each one's end only once.
fn neighbour(input: &mut Input<'_>) {
    const SIZE: u32 = 6;
    let hosts = (0..3).map(|stack| Host { stack, ..Host::default() }).collect();
    let members = (0..SIZE).map(|rank| Member { host: rank / 2, ..Member::default() }).collect();
    let (mut now, heartbeat) = (Instant::now(), Duration::from_secs(1));
    let roster = Arc::new(Roster { hosts, members, heartbeat });
    let mut detector = FailureDetector::new(0, roster, Some(6 * heartbeat), now);
    for peer in [1, 2, 5] {
        detector.connected(peer, "a pipe".into(), peer == 5, now);
    }
    detector.started();
    let mut ended = BTreeSet::new();
    while !input.is_empty() {
        let peer = 1 + input.below(SIZE as usize - 1) as u32;
        match input.below(16) {
            0 => detector.connected(peer, "a pipe".into(), input.flag(), now),
            1 => detector.disconnected(peer, input.flag()),
            2 => detector.closed(peer, "a pipe".into(), now),
            3 => detector.refused(peer, now),
            4 => detector.exited(peer, now),
            5 => detector.monitor(peer, input.flag(), now),
            6 => detector.unreachable(peer, input.flag()),
            7 => detector.inquire(peer, now),
            _ => match codec::decode(input.message::<Message>()) {
                Ok(message) => detector.received(peer, message, now),
                Err(error) => assert_printable(error),
            },
        }
        now += heartbeat / 4;
        // The detector would discount the time by which a tick is late.
        while detector.next_tick() <= now {
            detector.tick(detector.next_tick());
        }
        while let Some(output) = detector.output(now) {
            match output {
                Output::Event(Event::Lost { peer, fault }) => {
                    assert!(peer < SIZE && ended.insert(peer));
                    assert_fault(fault, SIZE);
                }
                Output::Event(Event::LostTogether { ranks, cause }) => {
                    assert!(
                        ranks.iter().all(|peer| (1..SIZE).contains(&peer) && ended.insert(peer))
                    );
                    assert_fault(cause, SIZE);
                }
                Output::Event(Event::Left { peer, cause }) => {
                    assert!(peer < SIZE && ended.insert(peer));
                    cause.into_iter().for_each(|fault| assert_fault(fault, SIZE));
                }
                Output::Event(Event::Notice { from: peer, .. })
                | Output::Send(peer, _)
                | Output::Close(peer)
                | Output::Connect(peer)
                | Output::Overflow(peer)
                | Output::GiveUp(peer)
                | Output::Unicast(peer, _) => assert!((1..SIZE).contains(&peer)),
                Output::Event(_) => {}
            }
        }
    }
}

fn assert_fault(fault: Fault, size: u32) {
    assert!(fault.rank.is_none_or(|rank| rank < size));
    assert_printable(fault);
}
