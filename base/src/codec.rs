//! Control messages as bytes. Data frames do not come through here.
//!
//! On a stream, a message is its length as a little-endian `u32`, then its bincode. Every reader
//! states the longest message that it accepts.

use std::io;

use bincode::{Decode, Encode, config};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The most memory that decoding one message may claim, whatever lengths it states inside.
const MAX_DECODED_BYTES: usize = 64 << 20;
/// A message up to this long has a much lower memory limit. All messages before authentication are this short.
pub const SHORT_BYTES: usize = 2 << 10;
/// None of our types needs anywhere near 128 times its encoded size in memory.
const MAX_DECODED_SHORT_BYTES: usize = 128 * SHORT_BYTES;

/// The bytes of `message`.
pub fn encode(message: &impl Encode) -> Vec<u8> {
    bincode::encode_to_vec(message, config::standard()).expect("plain data encodes into memory")
}

/// Cuts `items` into runs of at most `max_bytes`, each of which has at least one item.
pub fn batches<T: Encode>(items: Vec<T>, max_bytes: usize) -> Vec<Vec<T>> {
    let (mut batches, mut room) = (Vec::<Vec<T>>::new(), 0);
    for item in items {
        let bytes = encoded_len(&item);
        match batches.last_mut().filter(|_| bytes <= room) {
            Some(batch) => batch.push(item),
            None => {
                batches.push(vec![item]);
                room = max_bytes;
            }
        }
        room = room.saturating_sub(bytes);
    }
    batches
}

/// How many bytes `message` has.
pub fn encoded_len(message: &impl Encode) -> usize {
    let mut counter = bincode::enc::write::SizeWriter::default();
    bincode::encode_into_writer(message, &mut counter, config::standard())
        .expect("counting cannot fail");
    counter.bytes_written
}

/// Decodes one message, which must use all of `bytes`.
pub fn decode<T: Decode<()>>(bytes: &[u8]) -> io::Result<T> {
    if bytes.len() <= SHORT_BYTES {
        decode_within::<T, MAX_DECODED_SHORT_BYTES>(bytes)
    } else {
        decode_within::<T, MAX_DECODED_BYTES>(bytes)
    }
}

fn decode_within<T: Decode<()>, const MAX_BYTES: usize>(bytes: &[u8]) -> io::Result<T> {
    match bincode::decode_from_slice(bytes, config::standard().with_limit::<MAX_BYTES>()) {
        Ok((message, used)) if used == bytes.len() => Ok(message),
        Ok(_) => Err(invalid("a malformed message: it has bytes left over")),
        Err(error) => Err(invalid(format!("a malformed message: {error}"))),
    }
}

/// Writes one message, with one write.
pub async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Encode,
) -> io::Result<()> {
    let body = encode(message);
    let len = u32::try_from(body.len()).map_err(|_| invalid("a message over 4 GiB"))?;
    stream.write_all(&[&len.to_le_bytes()[..], &body].concat()).await
}

/// The bytes that [`write()`] would write, for a message that is known to be under 4 GiB.
pub fn frame(message: &impl Encode) -> Vec<u8> {
    let body = encode(message);
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

/// Reads one message of at most `max_bytes`, and no byte beyond it. If the future is dropped, the
/// stream is left in the middle of a message and must be closed.
pub async fn read<T: Decode<()>>(
    stream: &mut (impl AsyncRead + Unpin),
    max_bytes: usize,
) -> io::Result<T> {
    let len = stream.read_u32_le().await? as usize;
    check_len("a message", len, max_bytes)?;
    let mut body = vec![0; len];
    stream.read_exact(&mut body).await?;
    decode(&body)
}

/// Refuses a length from a peer that is over the limit. `what` is "a message", for example.
pub fn check_len(what: &str, len: usize, max_bytes: usize) -> io::Result<()> {
    let too_long = || invalid(format!("{what} of {len} bytes, where the limit is {max_bytes}"));
    (len <= max_bytes).then_some(()).ok_or_else(too_long)
}

/// The error for malformed input.
pub fn invalid(text: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, text.into())
}

/// A hash of `bytes` that is the same on every rank and in every release.
pub fn digest(bytes: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(&Sha256::digest(bytes)[..8])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_message_comes_back_unless_it_is_over_the_limit() {
        let mut bytes = Vec::new();
        write(&mut bytes, &"twelve bytes").await.unwrap();
        assert_eq!(read::<String>(&mut &bytes[..], 13).await.unwrap(), "twelve bytes");
        let error = read::<String>(&mut &bytes[..], 12).await.unwrap_err();
        assert_eq!(error.to_string(), "a message of 13 bytes, where the limit is 12");
    }

    #[test]
    fn a_huge_inner_length_is_refused_before_it_is_allocated() {
        assert!(decode::<Vec<u8>>(&encode(&(1u64 << 50))).is_err());
        assert!(decode::<u8>(&[1, 2]).is_err());
    }

    #[test]
    fn five_bytes_cannot_claim_a_megabyte() {
        let error = decode::<Vec<u8>>(&encode(&(1u64 << 20))).unwrap_err();
        assert_eq!(error.to_string(), "a malformed message: LimitExceeded");
        let long = vec![7u8; 1 << 20];
        assert_eq!(decode::<Vec<u8>>(&encode(&long)).unwrap(), long);
    }
}
