//! Namespaces that cannot be left behind.
//!
//! They have no name in any file system. Each set is held by a shell that waits on a pipe from this
//! process, so the kernel takes it down when this process ends, however that happens.

use std::env;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

pub struct Namespace {
    holder: Child,
}

impl Namespace {
    /// A user namespace in which we are root, with a network and mounts of its own.
    pub fn outermost() -> Result<Self, String> {
        let mut unshare = Command::new("unshare");
        unshare.env("PATH", path()).args(["--user", "--map-root-user"]);
        Self::hold(unshare)
    }

    /// Another network, with mounts and a host name, under the same root.
    pub fn nested(&self) -> Result<Self, String> {
        Self::hold(self.command("unshare"))
    }

    pub fn pid(&self) -> u32 {
        self.holder.id()
    }

    pub fn prefix(&self) -> Vec<String> {
        // Without root outside, the groups cannot be changed, which `nsenter` would try.
        let flags = "--preserve-credentials --user --net --mount --uts --ipc --wd";
        format!("nsenter --target {} {flags}", self.pid()).split(' ').map(Into::into).collect()
    }

    pub fn command(&self, program: &str) -> Command {
        let prefix = self.prefix();
        let mut command = Command::new(&prefix[0]);
        command.args(&prefix[1..]).arg(program).env("PATH", path());
        command
    }

    /// Runs `script` up to its first failure, and returns what it printed.
    pub fn shell(&self, script: &str) -> Result<String, String> {
        let mut shell = spawn(self.command("sh").arg("-e"))?;
        // The braces make the shell read it all before it runs any, so neither side blocks the other.
        // A shell that has failed already explains that better than the broken pipe does.
        let _ = write!(shell.stdin.take().unwrap(), "{{\n{script}\n}}\n");
        let output = shell.wait_with_output().map_err(|error| error.to_string())?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            return Err(format!("{}\n{} from:\n{script}", stderr.trim(), output.status));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    fn hold(mut unshare: Command) -> Result<Self, String> {
        unshare.args(["--net", "--mount", "--uts", "--ipc", "sh", "-c", "echo; read -r _"]);
        let mut space = Self { holder: spawn(&mut unshare)? };
        // Until it has answered, its pid may still lead to the namespaces of the machine itself.
        if space.holder.stdout.take().unwrap().read_exact(&mut [0]).is_err() {
            let mut why = String::new();
            let _ = space.holder.stderr.take().unwrap().read_to_string(&mut why);
            return Err(why);
        }
        space.holder.stderr = None;
        Ok(space)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}

fn spawn(command: &mut Command) -> Result<Child, String> {
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    child.map_err(|error| format!("{}: {error}", command.get_program().display()))
}

/// An ordinary user's `PATH` often lacks `nft`, `tc` and `bridge`.
fn path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}
