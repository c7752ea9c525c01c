//! The first bytes on every connection, to a rank or to the rendezvous.
//!
//! ```text
//! dialler                                      listener
//!   "ringway\0", version; TLS begins     ->
//!                                        <-    "ringway\0", version; TLS goes on
//!   hello, MAC(key, binding)             ->
//!                                        <-    answer, MAC(key, binding); or a refusal
//! ```
//!
//! The greeting has the same form in every version, so that two versions can recognise each other. All that follows
//! it is TLS. The binding is that of the TLS session, so a proof is of no use on any other connection. The key is never
//! sent, and the listener proves nothing to a dialler that lacks it.
//!
//! Nothing here has a deadline: callers set one.

use std::{fmt, io};

use bincode::{Decode, Encode};
use ringway_base::codec;
use ringway_transport::tls::Tls;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::hello::ClientHello;
use crate::key::{Digest, Key};

/// The version of everything that is sent over a connection or put in a store. All ranks must have the same one.
pub const VERSION: u16 = 9;
/// The most keys that a dialler can try on one connection.
pub const MAX_KEYS: usize = 24;

const MAGIC: [u8; 8] = *b"ringway\0";
/// The magic, the version, and bytes that are not used.
const GREETING_BYTES: usize = 26;
const MAX_MESSAGE_BYTES: usize = codec::SHORT_BYTES;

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
    /// The dialler lacks the key of what it asked for, which may be a job that has ended. It is told `Token`.
    Key,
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
            Self::Key => f.write_str("it has no key of this job"),
        }
    }
}

/// Says `hello`, proves each of `keys`, and returns the answer of a listener that has one of them.
pub async fn dial<S: AsyncRead + AsyncWrite + Unpin, Answer: Decode<()>>(
    stream: S,
    keys: &[Key],
    hello: &ClientHello,
) -> Result<(Tls<S>, Answer), Error> {
    let (mut stream, first) = Tls::client(stream)?;
    stream.socket_mut().write_all(&[greeting(), first].concat()).await?;
    check_version(read_greeting(stream.socket_mut()).await?)?;
    stream.shake_hands().await?;
    let (binding, keys) = (stream.binding()?, &keys[..keys.len().min(MAX_KEYS)]);
    let proofs = Vec::from_iter(keys.iter().map(|key| key.digest(&[b"hello", &binding])));
    codec::write(&mut stream, &(hello, proofs)).await?;
    if hello.stays_encrypted() {
        stream.read_ahead();
    }
    let reply: Option<(Digest, Answer)> = codec::read(&mut stream, MAX_MESSAGE_BYTES).await?;
    let is_proof =
        |proof: &Digest| keys.iter().any(|key| key.has_made(&[b"answer", &binding], proof));
    let (_, answer) = reply.filter(|(proof, _)| is_proof(proof)).ok_or(Error::Token)?;
    Ok((stream, answer))
}

/// Returns the hello of a dialler that has proved that it knows `key`, and the means to answer.
pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    key: &Key,
) -> Result<(Tls<S>, ClientHello, Session), Error> {
    let request = Request::read(stream).await?;
    match request.check([key.clone()]) {
        Some(session) => Ok((request.stream, request.hello, session)),
        None => Err(request.refuse(false).await),
    }
}

/// A hello whose proofs have yet to be checked.
pub(crate) struct Request<S> {
    pub(crate) stream: Tls<S>,
    pub(crate) hello: ClientHello,
    proofs: Vec<Digest>,
    binding: [u8; 32],
}

impl<S: AsyncRead + AsyncWrite + Unpin> Request<S> {
    pub(crate) async fn read(mut stream: S) -> Result<Self, Error> {
        let version = read_greeting(&mut stream).await?;
        stream.write_all(&greeting()).await?;
        check_version(version)?;
        let mut stream = Tls::server(stream)?;
        stream.shake_hands().await?;
        let (hello, mut proofs): (ClientHello, Vec<_>) =
            codec::read(&mut stream, MAX_MESSAGE_BYTES).await?;
        proofs.truncate(MAX_KEYS);
        if hello.stays_encrypted() {
            stream.read_ahead();
        }
        Ok(Self { binding: stream.binding()?, stream, hello, proofs })
    }

    /// The session of the first of `keys` that the dialler has proved.
    pub(crate) fn check(&self, keys: impl IntoIterator<Item = Key>) -> Option<Session> {
        let is_proved = |key: &Key| {
            self.proofs.iter().any(|proof| key.has_made(&[b"hello", &self.binding], proof))
        };
        keys.into_iter().find(is_proved).map(|key| Session { key, binding: self.binding })
    }

    /// Tells the dialler that it has no key that fits, and returns the reason.
    pub(crate) async fn refuse(mut self, is_rendezvous: bool) -> Error {
        let _ = refuse(&mut self.stream).await;
        match self.hello {
            ClientHello::Claim(_) if is_rendezvous => Error::Token,
            ClientHello::Newcomer => Error::Token,
            _ => Error::Key,
        }
    }
}

/// A handshake that lacks only its answer.
#[derive(Debug)]
pub struct Session {
    key: Key,
    binding: [u8; 32],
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
        codec::write(stream, &Some((self.key.digest(&[b"answer", &self.binding]), answer))).await
    }
}

/// Ends a handshake as if the dialler had proved no key.
pub async fn refuse(stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    codec::write(stream, &None::<()>).await
}

fn greeting() -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
    bytes.resize(GREETING_BYTES, 0);
    bytes
}

/// Returns the other end's version.
async fn read_greeting(stream: &mut (impl AsyncRead + Unpin)) -> Result<u16, Error> {
    let (mut bytes, mut len) = ([0; GREETING_BYTES], 0);
    while len < GREETING_BYTES {
        len += match stream.read(&mut bytes[len..]).await? {
            0 => return Err(Error::Io(io::ErrorKind::UnexpectedEof.into())),
            more => more,
        };
        if len >= MAGIC.len() && !bytes.starts_with(&MAGIC) {
            return Err(Error::Stranger);
        }
    }
    Ok(u16::from_le_bytes([bytes[MAGIC.len()], bytes[MAGIC.len() + 1]]))
}

fn check_version(version: u16) -> Result<(), Error> {
    (version == VERSION).then_some(()).ok_or(Error::Version(version))
}

#[cfg(test)]
mod tests {
    use tokio::io::{DuplexStream, copy_bidirectional, duplex, join, sink, split};

    use super::*;

    const HELLO: ClientHello =
        ClientHello::Child { parent: *b"a private hello!", may_be_early: false };
    const ANSWER: &str = "a private answer";

    async fn ask(stream: DuplexStream, tokens: &[Option<&str>]) -> Result<String, Error> {
        let keys = Vec::from_iter(tokens.iter().copied().map(Key::new));
        Ok(dial(stream, &keys, &HELLO).await?.1)
    }

    async fn answer(stream: DuplexStream, token: Option<&str>) -> Result<(), Error> {
        let (mut stream, _, session) = accept(stream, &Key::new(token)).await?;
        Ok(session.answer(&mut stream, &ANSWER).await?)
    }

    #[tokio::test]
    async fn only_a_key_that_both_have_passes() {
        let (a, b) = (Some("a"), Some("b"));
        let cases: [(&[_], _, _); 6] = [
            (&[None], None, true),
            (&[a], a, true),
            (&[b, None, a], a, true),
            (&[None], a, false),
            (&[a], None, false),
            (&[a, None], b, false),
        ];
        for (ours, theirs, passes) in cases {
            let (near, far) = duplex(4096);
            let outcomes = format!("{:?}", tokio::join!(ask(near, ours), answer(far, theirs)));
            assert_eq!(
                outcomes,
                if passes {
                    "(Ok(\"a private answer\"), Ok(()))"
                } else {
                    "(Err(Token), Err(Key))"
                }
            );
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
        let ((dialler, near), (listener, far), token) = (duplex(4096), duplex(4096), [Some(token)]);
        let (near, far) = (split(near), split(far));
        let (asked, _, there, back) = tokio::join!(
            ask(dialler, &token),
            answer(listener, token[0]),
            tap(near.0, far.1),
            tap(far.0, near.1)
        );
        assert_eq!(asked.unwrap(), ANSWER);
        (there, back)
    }

    #[tokio::test]
    async fn a_listener_on_the_path_hears_no_part_of_the_token_or_the_messages() {
        let token = "correct horse battery staple";
        let (there, back) = overhear(token).await;
        let connection = [there, back].concat();
        for part in token.as_bytes().windows(8).chain([&b"private "[..]]) {
            assert!(
                !connection.windows(8).any(|heard| heard == part),
                "{part:?} is in {connection:?}"
            );
        }
    }

    #[tokio::test]
    async fn a_recorded_handshake_passes_at_neither_end() {
        let (key, (there, back)) = ([Key::new(Some("secret"))], overhear("secret").await);
        let accepted = accept(join(&there[..], sink()), &key[0]).await.map(drop);
        let dialled = dial::<_, String>(join(&back[..], sink()), &key, &HELLO).await.map(drop);
        for error in [accepted.unwrap_err(), dialled.unwrap_err()] {
            assert_eq!(error.to_string(), "a bad TLS record: cannot decrypt peer's message");
        }
    }

    #[tokio::test]
    async fn proofs_that_are_passed_on_from_one_session_to_another_do_not_pass() {
        let ((dialler, mut near), (listener, far)) = (duplex(4096), duplex(4096));
        let between = async {
            read_greeting(&mut near).await?;
            near.write_all(&greeting()).await?;
            let (mut near, (mut far, first)) = (Tls::server(near)?, Tls::client(far)?);
            far.socket_mut().write_all(&[greeting(), first].concat()).await?;
            read_greeting(far.socket_mut()).await?;
            tokio::try_join!(near.shake_hands(), far.shake_hands())?;
            Ok::<_, Error>(copy_bidirectional(&mut near, &mut far).await?)
        };
        let token = [Some("secret")];
        let (asked, answered, _) =
            tokio::join!(ask(dialler, &token), answer(listener, token[0]), between);
        assert_eq!(format!("{asked:?} {answered:?}"), "Err(Token) Err(Key)");
    }

    #[tokio::test]
    async fn another_version_is_told_ours() {
        let (mut near, far) = duplex(4096);
        near.write_all(&[&MAGIC[..], &(VERSION + 1).to_le_bytes(), &[0; 16]].concat())
            .await
            .unwrap();
        let error = answer(far, None).await.unwrap_err();
        assert!(matches!(error, Error::Version(theirs) if theirs == VERSION + 1), "{error}");
        assert_eq!(read_greeting(&mut near).await.unwrap(), VERSION);
    }

    #[tokio::test]
    async fn a_stranger_is_told_nothing() {
        let (mut near, far) = duplex(4096);
        near.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        assert!(matches!(answer(far, None).await, Err(Error::Stranger)));
        assert_eq!(near.read(&mut [0; 1]).await.unwrap(), 0);
    }
}
