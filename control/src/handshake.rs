//! The first bytes on every connection, to a rank or to the rendezvous.
//!
//! ```text
//! dialler                                      listener
//!   "ringway\0", version, nonce          ->
//!                                        <-    "ringway\0", version, nonce
//!   hello, MAC(token, nonces, hello)     ->
//!                                        <-    answer, MAC(token, nonces, answer); or a refusal
//! ```
//!
//! The greeting has the same form in every version, so that two versions can recognise each other. The token is never
//! sent, and the listener signs nothing for a dialler that lacks it. With no token the key is empty, and the exchange
//! is otherwise the same.
//!
//! Nothing here has a deadline: callers set one, and close the stream if they drop a future.

use std::sync::{Arc, Weak};
use std::{fmt, io};

use bincode::{Decode, Encode};
use hmac::{Hmac, Mac};
use parking_lot::Mutex;
use ringway_base::{codec, os};
use sha2::Sha256;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The version of everything that is sent over a connection or put in a store. All ranks must have the same one.
pub const VERSION: u16 = 6;

const MAGIC: [u8; 8] = *b"ringway\0";
const MAX_MESSAGE_BYTES: usize = codec::SHORT_BYTES;

type Nonce = [u8; 16];
type Signed = (Vec<u8>, [u8; 32]);

/// The secret that both ends must know.
#[derive(Clone)]
pub struct Key {
    mac: Hmac<Sha256>,
    is_secret: bool,
}

/// The keys that a listener accepts. Its clones share them.
#[derive(Clone, Debug, Default)]
pub struct Keyring {
    lasting: Option<Key>,
    held: Arc<Mutex<Vec<Weak<Key>>>>,
}

impl Key {
    /// The key for a token, or for a job without one.
    pub fn new(token: Option<&str>) -> Self {
        Self::of_secret(token.unwrap_or_default().as_bytes())
    }

    /// The key for these bytes.
    pub fn of_secret(secret: &[u8]) -> Self {
        let mac = Hmac::new_from_slice(secret).expect("HMAC takes a key of any length");
        Self { mac, is_secret: !secret.is_empty() }
    }

    /// Whether it is any key but that of a job without a token, which everybody knows.
    pub fn is_secret(&self) -> bool {
        self.is_secret
    }

    /// A digest of `parts` that only holders of the key can make.
    pub fn digest(&self, parts: &[&[u8]]) -> [u8; 32] {
        self.mac(parts).finalize().into_bytes().into()
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = self.mac.clone();
        for part in parts {
            mac.update(&(part.len() as u64).to_le_bytes());
            mac.update(part);
        }
        mac
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.digest(&[]) == other.digest(&[])
    }
}

impl Keyring {
    /// Accepts `key` for as long as the result is held.
    pub fn add(&self, key: &Key) -> Arc<Key> {
        let (mut held, key) = (self.held.lock(), Arc::new(key.clone()));
        held.retain(|known| known.strong_count() > 0);
        held.push(Arc::downgrade(&key));
        key
    }

    fn keys(&self) -> Vec<Key> {
        let held = self.held.lock();
        let held = held.iter().filter_map(|key| Some(Key::clone(&*key.upgrade()?)));
        self.lasting.iter().cloned().chain(held).collect()
    }
}

impl From<Key> for Keyring {
    fn from(key: Key) -> Self {
        Self { lasting: Some(key), held: Arc::default() }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// Why a handshake failed.
#[derive(Debug)]
pub enum Error {
    /// The connection broke, or carried a malformed message.
    Io(io::Error),
    /// The other end is some other program.
    Stranger,
    /// The other end speaks this other version.
    Version(u16),
    /// The two ends have different tokens.
    Token,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                f.write_str("the connection was closed during the handshake")
            }
            Self::Io(error) => error.fmt(f),
            Self::Stranger => f.write_str("a program other than ringway answered"),
            Self::Version(theirs) => write!(
                f,
                "it speaks version {theirs} of ringway's protocol, and this rank version {VERSION}"
            ),
            Self::Token => f.write_str("it has a different RINGWAY_TOKEN"),
        }
    }
}

/// Says `hello` and returns the listener's answer.
pub async fn dial<Answer: Decode<()>>(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    key: &Key,
    hello: &impl Encode,
) -> Result<Answer, Error> {
    let ours = greet(stream).await?;
    let Greeting { version, nonce: theirs } = Greeting::read(stream).await?;
    if version != VERSION {
        return Err(Error::Version(version));
    }
    let session = Session { key: key.clone(), dialler: ours, listener: theirs };
    codec::write(stream, &session.sign(b"hello", hello)).await?;
    let answer: Option<Signed> = codec::read(stream, MAX_MESSAGE_BYTES).await?;
    session.verify(b"answer", &answer.ok_or(Error::Token)?)
}

/// Returns the hello of a dialler that has proved that it knows the key, and the means to answer.
pub async fn accept<Hello: Decode<()>>(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    key: &Key,
) -> Result<(Hello, Session), Error> {
    Greeting::read(stream).await?.accept(stream, &key.clone().into()).await
}

/// The first bytes from the other end. They show that it speaks our protocol, but do not authenticate it.
pub(crate) struct Greeting {
    version: u16,
    nonce: Nonce,
}

impl Greeting {
    pub(crate) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> Result<Self, Error> {
        let mut magic = [0; MAGIC.len()];
        stream.read_exact(&mut magic).await?;
        if magic != MAGIC {
            return Err(Error::Stranger);
        }
        let mut rest = [0; 2 + size_of::<Nonce>()];
        stream.read_exact(&mut rest).await?;
        let [low, high, nonce @ ..] = rest;
        Ok(Self { version: u16::from_le_bytes([low, high]), nonce })
    }

    /// The rest of [`accept`].
    pub(crate) async fn accept<Hello: Decode<()>>(
        self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        keys: &Keyring,
    ) -> Result<(Hello, Session), Error> {
        let ours = greet(stream).await?;
        if self.version != VERSION {
            return Err(Error::Version(self.version));
        }
        let signed = codec::read(stream, MAX_MESSAGE_BYTES).await?;
        for key in keys.keys() {
            let session = Session { key, dialler: self.nonce, listener: ours };
            match session.verify(b"hello", &signed) {
                Err(Error::Token) => {}
                hello => return Ok((hello?, session)),
            }
        }
        codec::write(stream, &None::<Signed>).await?;
        Err(Error::Token)
    }
}

/// A handshake that lacks only its answer.
#[derive(Debug)]
pub struct Session {
    key: Key,
    dialler: Nonce,
    listener: Nonce,
}

impl Session {
    /// The key that the dialler has proved.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// Ends the handshake.
    pub async fn answer(
        self,
        stream: &mut (impl AsyncWrite + Unpin),
        answer: &impl Encode,
    ) -> io::Result<()> {
        codec::write(stream, &Some(self.sign(b"answer", answer))).await
    }

    fn sign(&self, role: &[u8], message: &impl Encode) -> Signed {
        let body = codec::encode(message);
        let digest = self.key.digest(&[role, &self.dialler, &self.listener, &body]);
        (body, digest)
    }

    fn verify<T: Decode<()>>(&self, role: &[u8], (body, digest): &Signed) -> Result<T, Error> {
        let mac = self.key.mac(&[role, &self.dialler, &self.listener, body]);
        mac.verify_slice(digest).map_err(|_| Error::Token)?;
        Ok(codec::decode(body)?)
    }
}

async fn greet(stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<Nonce> {
    let nonce: Nonce = os::random()?;
    stream.write_all(&[&MAGIC[..], &VERSION.to_le_bytes(), &nonce].concat()).await?;
    Ok(nonce)
}

#[cfg(test)]
mod tests {
    use tokio::io::{duplex, join, sink, split};

    use super::*;

    async fn shake(ours: Option<&str>, theirs: Option<&str>) -> (String, String) {
        let (mut near, mut far) = duplex(4096);
        let dialled = async { dial::<u32>(&mut near, &Key::new(ours), &20u32).await };
        let accepted = async {
            let (hello, session) = accept::<u32>(&mut far, &Key::new(theirs)).await?;
            session.answer(&mut far, &(hello + 1)).await?;
            Ok::<_, Error>(hello)
        };
        let (dialled, accepted) = tokio::join!(dialled, accepted);
        (format!("{dialled:?}"), format!("{accepted:?}"))
    }

    #[tokio::test]
    async fn only_equal_tokens_pass() {
        for token in [None, Some("secret")] {
            assert_eq!(shake(token, token).await, ("Ok(21)".into(), "Ok(20)".into()));
        }
        for (ours, theirs) in [(None, Some("a")), (Some("a"), None), (Some("a"), Some("b"))] {
            assert_eq!(shake(ours, theirs).await, ("Err(Token)".into(), "Err(Token)".into()));
        }
    }

    /// What a dialler and a listener that both have `token` send, in a handshake that passes.
    async fn overhear(token: &str) -> (Vec<u8>, Vec<u8>) {
        async fn tap(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Vec<u8> {
            let mut heard = Vec::new();
            while let Ok(byte) = from.read_u8().await {
                heard.push(byte);
                to.write_u8(byte).await.unwrap();
            }
            heard
        }
        let key = &Key::new(Some(token));
        let ((mut dialler, near), (mut listener, far)) = (duplex(4096), duplex(4096));
        let (near, far) = (split(near), split(far));
        let dialled = async move { dial::<u32>(&mut dialler, key, &20u32).await.unwrap() };
        let accepted = async move {
            let (hello, session) = accept::<u32>(&mut listener, key).await.unwrap();
            session.answer(&mut listener, &(hello + 1)).await.unwrap();
        };
        let (answer, (), there, back) =
            tokio::join!(dialled, accepted, tap(near.0, far.1), tap(far.0, near.1));
        assert_eq!(answer, 21);
        (there, back)
    }

    #[tokio::test]
    async fn no_part_of_the_token_crosses_the_wire() {
        let token = "correct horse battery staple";
        let (there, back) = overhear(token).await;
        let connection = [there, back].concat();
        for part in token.as_bytes().windows(8) {
            assert!(
                !connection.windows(8).any(|heard| heard == part),
                "{part:?} is in {connection:?}"
            );
        }
    }

    #[tokio::test]
    async fn a_recorded_handshake_passes_at_neither_end() {
        let (key, (there, back)) = (Key::new(Some("secret")), overhear("secret").await);
        let accepted = accept::<u32>(&mut join(&there[..], sink()), &key).await.unwrap_err();
        let dialled = dial::<u32>(&mut join(&back[..], sink()), &key, &20u32).await.unwrap_err();
        for error in [accepted, dialled] {
            assert_eq!(error.to_string(), "it has a different RINGWAY_TOKEN");
        }
    }

    #[tokio::test]
    async fn another_version_is_told_ours() {
        let (mut near, mut far) = duplex(4096);
        near.write_all(&[&MAGIC[..], &[9, 0], &[0; 16]].concat()).await.unwrap();
        let error = accept::<u32>(&mut far, &Key::new(None)).await.unwrap_err();
        assert!(matches!(error, Error::Version(9)), "{error}");
        assert_eq!(Greeting::read(&mut near).await.unwrap().version, VERSION);
    }

    #[tokio::test]
    async fn a_stranger_is_told_nothing() {
        let (mut near, mut far) = duplex(4096);
        near.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        assert!(matches!(accept::<u32>(&mut far, &Key::new(None)).await, Err(Error::Stranger)));
        drop(far);
        assert_eq!(near.read(&mut [0; 1]).await.unwrap(), 0);
    }
}
