//! What the fuzz targets share: cutting an input into parts, and checks that hold for all of them.

pub mod pipe;

use std::sync::LazyLock;

use bincode::Decode;
use tokio::runtime::{Builder, Runtime};

/// What is left of a fuzzer's input. Past its end, numbers are zero and chunks are empty.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, len: usize) -> &'a [u8] {
        let head;
        (head, self.0) = self.0.split_at(len.min(self.0.len()));
        head
    }

    pub fn byte(&mut self) -> u8 {
        self.take(1).first().copied().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    /// A number under `bound`, which is at most 256.
    pub fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A number under 256, or seldom any number.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            u8::MAX => u64::from_le_bytes([(); 8].map(|()| self.byte())),
            small => small.into(),
        }
    }

    /// Text that is plain, empty, numbered or unsafe for a terminal.
    pub fn text(&mut self) -> String {
        self.pick(&["eth0", "", "node07", "node08", "lo", "\x1b[2J", "é\u{202e}1", "</script>\r'"])
            .into()
    }

    /// As many bytes as the next byte says.
    pub fn chunk(&mut self) -> &'a [u8] {
        let len = self.byte();
        self.take(len.into())
    }

    /// Writes a few bytes over `bytes`, or none.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        if self.flag() {
            let (start, len) = (self.below(bytes.len().clamp(1, 256)), 1 + self.below(9));
            bytes.iter_mut().skip(start).zip(self.take(len)).for_each(|(to, from)| *to = *from);
        }
    }

    /// The bytes of the `T` that comes next, or all that is left if none does. Our decoder refuses
    /// bytes left over, and a fuzzer would seldom guess the length.
    pub fn message<T: Decode<()>>(&mut self) -> &'a [u8] {
        let config = bincode::config::standard().with_limit::<{ 1 << 20 }>();
        let decoded = bincode::decode_from_slice::<T, _>(self.0, config);
        self.take(decoded.map_or(usize::MAX, |(_, len)| len))
    }
}

/// Whatever we show to a user must be safe for a terminal.
#[track_caller]
pub fn assert_printable(text: impl ToString) {
    let text = text.to_string();
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    assert!(text.chars().all(|c| c == '\n' || !(c.is_control() || reorders(c))), "{text:?}");
}

/// Runs `task` on a clock that jumps to the next timer whenever all is idle.
pub fn block_on<T>(task: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
    });
    RUNTIME.block_on(task)
}
