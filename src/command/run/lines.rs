//! Merging the byte streams of all ranks into one, line by line. No I/O happens here.
//!
//! A line is held until it is whole, unless it has a carriage return in it: that is a progress
//! bar, which may go on for hours, so it is passed on as it comes.

/// A longer line is cut into lines of this length.
const MAX_LINE_BYTES: usize = 64 << 10;

pub struct Merger {
    streams: Vec<Stream>,
    /// The rank whose unfinished line is the last thing in the output.
    open: Option<usize>,
    after_return: bool,
    merged: Vec<u8>,
}

struct Stream {
    prefix: String,
    held: Vec<u8>,
    is_bar: bool,
}

impl Merger {
    pub fn new(ranks: usize, prefixed: bool) -> Self {
        let stream = |rank| Stream {
            prefix: if prefixed { format!("[{rank}] ") } else { String::new() },
            held: Vec::new(),
            is_bar: false,
        };
        let streams = (0..ranks).map(stream).collect();
        Self { streams, open: None, after_return: false, merged: Vec::new() }
    }

    /// Takes bytes from a rank, and returns what can be written now.
    pub fn push(&mut self, rank: usize, bytes: &[u8]) -> &[u8] {
        self.merged.clear();
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            match piece {
                [text @ .., b'\n'] => {
                    self.hold(rank, text);
                    self.end_line(rank);
                }
                [text @ .., b'\r'] => {
                    self.hold(rank, text);
                    self.release(rank);
                    self.merged.push(b'\r');
                    self.after_return = true;
                    self.streams[rank].is_bar = true;
                }
                text => {
                    self.hold(rank, text);
                    if self.streams[rank].is_bar {
                        self.release(rank);
                    }
                }
            }
        }
        &self.merged
    }

    /// Returns the last line of a rank that did not end it.
    pub fn close(&mut self, rank: usize) -> &[u8] {
        self.merged.clear();
        if !self.streams[rank].held.is_empty() || self.open == Some(rank) {
            self.end_line(rank);
        }
        &self.merged
    }

    /// Returns what ends a progress bar's line, so that another can be written.
    pub fn end_open_line(&mut self) -> &'static [u8] {
        if self.open.take().is_some() { b"\n" } else { b"" }
    }

    fn hold(&mut self, rank: usize, mut text: &[u8]) {
        loop {
            let held = &mut self.streams[rank].held;
            let (fits, rest) = text.split_at(text.len().min(MAX_LINE_BYTES - held.len()));
            held.extend_from_slice(fits);
            if rest.is_empty() {
                return;
            }
            self.end_line(rank);
            text = rest;
        }
    }

    fn end_line(&mut self, rank: usize) {
        let stream = &mut self.streams[rank];
        let was_bar = std::mem::take(&mut stream.is_bar);
        let ended_by_another_rank = was_bar && stream.held.is_empty() && self.open != Some(rank);
        if !ended_by_another_rank {
            self.release(rank);
            self.merged.push(b'\n');
            self.open = None;
        }
    }

    /// Moves what is held for a rank to the output, on a line that bears its prefix.
    fn release(&mut self, rank: usize) {
        let stream = &mut self.streams[rank];
        let before = self.open.replace(rank);
        if before.is_some_and(|other| other != rank) {
            self.merged.push(b'\n');
        }
        if before != Some(rank) || (self.after_return && !stream.held.is_empty()) {
            self.merged.extend_from_slice(stream.prefix.as_bytes());
            self.after_return = false;
        }
        self.merged.append(&mut stream.held);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge(pushes: &[(usize, &str)]) -> String {
        let mut merger = Merger::new(2, true);
        let mut all = Vec::new();
        for (rank, text) in pushes {
            all.extend_from_slice(merger.push(*rank, text.as_bytes()));
        }
        for rank in 0..2 {
            all.extend_from_slice(merger.close(rank));
        }
        String::from_utf8(all).unwrap()
    }

    #[test]
    fn lines_stay_whole() {
        let merged = merge(&[(0, "a"), (1, "x\n\ny"), (0, "b\n")]);
        assert_eq!(merged, "[1] x\n[1] \n[0] ab\n[1] y\n");
    }

    #[test]
    fn crlf_is_one_line_end_however_it_arrives() {
        assert_eq!(merge(&[(0, "a\r\nb\r"), (0, "\n")]), "[0] a\r\n[0] b\r\n");
        assert_eq!(merge(&[(0, "a\r"), (1, "x\n"), (0, "\n")]), "[0] a\r\n[1] x\n");
    }

    #[test]
    fn each_frame_of_a_bar_is_prefixed_and_not_held() {
        let mut merger = Merger::new(2, true);
        assert_eq!(merger.push(0, b"1%\r2%"), b"[0] 1%\r[0] 2%");
        assert_eq!(merger.push(0, b"\r3%"), b"\r[0] 3%");
        assert_eq!(merger.push(1, b"x\n"), b"\n[1] x\n");
    }

    #[test]
    fn only_a_line_over_the_limit_is_cut() {
        let full = "x".repeat(MAX_LINE_BYTES);
        assert_eq!(merge(&[(0, &full), (0, "\n")]), format!("[0] {full}\n"));
        assert_eq!(merge(&[(0, &full), (0, "y\n")]), format!("[0] {full}\n[0] y\n"));
    }
}
