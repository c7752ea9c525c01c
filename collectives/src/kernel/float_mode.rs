//! One floating-point mode for every reduction.
//!
//! The mode belongs to a thread, and a new thread inherits its parent's. Programs change it to flush
//! subnormals to zero, as `torch.set_flush_denormal` and `-ffast-math` do, or to round another way.
//! Ranks compute the same element on whichever thread drives their engine, and must get the same bits.

#![allow(unsafe_code)]

/// Runs `work` in the mode that IEEE 754 and Rust take as the default, and then restores the thread's own.
#[inline]
pub fn in_default_float_mode<T>(work: impl FnOnce() -> T) -> T {
    let own = register::read();
    let _restore = (own & register::MODE != register::DEFAULT).then(|| {
        register::write(register::DEFAULT);
        Restore(own)
    });
    call(work)
}

/// The compiler may move arithmetic past a change of mode, but not out of a call.
#[inline(never)]
fn call<T>(work: impl FnOnce() -> T) -> T {
    std::hint::black_box(std::hint::black_box(work)())
}

struct Restore(u64);

impl Drop for Restore {
    fn drop(&mut self) {
        register::write(self.0);
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// All of MXCSR but the flags of past exceptions.
    pub(super) const MODE: u64 = 0xffc0;
    pub(super) const DEFAULT: u64 = 0x1f80;

    #[inline]
    pub(super) fn read() -> u64 {
        let mut value = 0u32;
        // SAFETY: it writes the four bytes of `value`, and nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value.into()
    }

    pub(super) fn write(value: u64) {
        let value = value as u32;
        // SAFETY: the value is the default, which Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// All of FPCR.
    pub(super) const MODE: u64 = u64::MAX;
    pub(super) const DEFAULT: u64 = 0;

    #[inline]
    pub(super) fn read() -> u64 {
        let value;
        // SAFETY: it only reads a register that every thread may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value
    }

    pub(super) fn write(value: u64) {
        // SAFETY: the value is the default, which Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack)) };
    }
}

/// PyTorch can flush subnormals on no other architecture, so the thread's mode is taken as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(super) const MODE: u64 = 0;
    pub(super) const DEFAULT: u64 = 0;

    pub(super) fn read() -> u64 {
        DEFAULT
    }

    pub(super) fn write(_: u64) {}
}
