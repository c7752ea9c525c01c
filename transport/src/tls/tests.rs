//! Sessions in memory, whose bytes the tests can read and change.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use super::*;
use crate::connection::ByteStream;

/// One direction of a socket that moves at most `step` bytes in a call, and holds at most `room`.
struct Wire {
    bytes: VecDeque<u8>,
    step: usize,
    room: usize,
}

impl ByteStream for Wire {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let before = self.bytes.len();
        let most = self.step.min(self.room - before);
        self.bytes.extend(parts.iter().flat_map(|part| part.iter()).take(most));
        Ok(self.bytes.len() - before)
    }

    fn read<'a>(&'a mut self, _: &mut [u8], spare: &'a mut [u8]) -> io::Result<(usize, &'a [u8])> {
        let len = self.step.min(spare.len()).min(self.bytes.len());
        spare.iter_mut().zip(self.bytes.drain(..len)).for_each(|(to, byte)| *to = byte);
        Ok((0, &spare[..len]))
    }
}

async fn pair() -> [Tls<DuplexStream>; 2] {
    let (near, far) = duplex(1 << 16);
    let ((mut client, first), mut server) = (Tls::client(near).unwrap(), Tls::server(far).unwrap());
    client.socket_mut().write_all(&first).await.unwrap();
    let dial = async {
        client.shake_hands().await?;
        client.flush().await
    };
    tokio::try_join!(dial, server.shake_hands()).unwrap();
    [client, server]
}

fn records() -> [Records; 2] {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(pair()).map(|tls| Records::new(tls.into_parts().1).unwrap())
}

fn payload(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index * 7 + index / 251) as u8).collect()
}

/// Reads until nothing more comes, and returns that with the error, if there was one.
fn drain(
    reader: &mut Records,
    wire: &mut Wire,
    sizes: (usize, usize),
) -> (Vec<u8>, Option<io::Error>) {
    let (mut direct, mut spare, mut all) = (vec![0; sizes.0], vec![0; sizes.1], Vec::new());
    while reader.holds_input() || !wire.bytes.is_empty() {
        match reader.read(wire, &mut direct, &mut spare) {
            Ok((placed, spilled)) => all.extend(direct[..placed].iter().chain(&spare[..spilled])),
            Err(error) => return (all, Some(error)),
        }
    }
    (all, None)
}

#[tokio::test]
async fn a_socket_goes_on_without_tls_and_loses_no_byte() {
    let [mut client, mut server] = pair().await;
    assert_eq!(client.binding().unwrap(), server.binding().unwrap());
    assert_ne!(client.binding().unwrap(), pair().await[0].binding().unwrap());
    client.write_all(&payload(20_000)).await.unwrap();
    client.into_plain().write_all(b"plain").await.unwrap();
    let (mut secret, mut plain) = (vec![0; 20_000], Vec::new());
    server.read_exact(&mut secret).await.unwrap();
    server.into_plain().read_to_end(&mut plain).await.unwrap();
    assert_eq!((secret, &plain[..]), (payload(20_000), &b"plain"[..]));
}

#[tokio::test]
async fn a_stream_that_reads_ahead_takes_a_full_record_and_short_ones_at_once() {
    for first in (16_000..20_000).step_by(250) {
        let ([mut client, mut server], sent) = (pair().await, payload(30_000));
        server.read_ahead();
        for part in [&sent[..first], &sent[first..]] {
            client.write_all(part).await.unwrap();
        }
        let mut received = vec![0; sent.len()];
        server.read_exact(&mut received).await.unwrap();
        assert!(received == sent);
    }
}

#[test]
fn a_secret_opens_only_for_its_request_and_is_not_in_the_reply() {
    let ((ours, bytes), (other, _)) =
        (SecretRequest::new().unwrap(), SecretRequest::new().unwrap());
    let secret: [u8; 32] = payload(32).try_into().unwrap();
    let reply = send_secret(&bytes, &secret).unwrap();
    assert!(!reply.windows(8).any(|seen| secret.windows(8).any(|part| part == seen)));
    assert!(other.open::<32>(&reply).is_err());
    assert_eq!(ours.open(&reply).unwrap(), secret);
    assert!(send_secret(&bytes[..40], &secret).unwrap().is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 200,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn bytes_cross_whole_through_short_writes_short_reads_and_new_keys(
        len in 1..300_000_usize,
        (step, room) in (500..100_000_usize, 500..200_000_usize),
        sizes in (0..40_000_usize, 1..20_000_usize),
    ) {
        let ([mut writer, mut reader], sent) = (records(), payload(len));
        let (mut wire, mut taken, mut received) = (Wire { bytes: VecDeque::new(), step, room }, 0, Vec::new());
        for round in 0.. {
            if taken == len && !writer.holds_output() {
                break;
            } else if round == 1 {
                writer.refresh_keys();
            }
            let (head, tail) = sent[taken..].split_at((len - taken).min(64));
            taken += writer.write(&mut wire, &[IoSlice::new(head), IoSlice::new(tail)]).unwrap();
            let (bytes, error) = drain(&mut reader, &mut wire, sizes);
            prop_assert!(error.is_none());
            received.extend(bytes);
        }
        prop_assert!(received == sent);
    }

    #[test]
    fn a_flipped_repeated_or_missing_record_ends_the_stream_before_it(
        damage in 0..3,
        record in 0..3_usize,
        (at, bit) in (5..122_usize, 0..8),
    ) {
        const RECORD_BYTES: usize = 122;
        let ([mut writer, mut reader], sent) = (records(), payload(400));
        let mut wire = Wire { bytes: VecDeque::new(), step: 150, room: usize::MAX };
        for part in sent.chunks(100) {
            writer.write(&mut wire, &[IoSlice::new(part)]).unwrap();
        }
        let (mut bytes, start) = (Vec::from(wire.bytes), record * RECORD_BYTES);
        prop_assert_eq!(bytes.len(), 4 * RECORD_BYTES);
        let chosen = start..start + RECORD_BYTES;
        match damage {
            0 => bytes[start + at] ^= 1_u8 << bit,
            1 => drop(bytes.drain(chosen)),
            _ => drop(bytes.splice(start..start, bytes[chosen].to_vec())),
        }
        wire.bytes = bytes.into();
        let (received, error) = drain(&mut reader, &mut wire, (64, 64));
        prop_assert!(sent[..100 * (record + usize::from(damage == 2))].starts_with(&received));
        prop_assert_eq!(error.unwrap().kind(), io::ErrorKind::InvalidData);
    }
}
