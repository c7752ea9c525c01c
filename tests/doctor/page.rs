//! The page in a real browser, and names that try to be more than text.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::common::assert_mentions;
use crate::job::DoctorJob;
use crate::lab::{Host, Lab};

const SET_HOST_NAME: i64 = nix::libc::SYS_sethostname;
const NIC: &str = "'$(id)'<b>";
const HOST: &str = "<img src=x onerror=document.title=1></script>";

/// Points at the cell in the first row and the last column of the first map, and notes what the page has become.
const PROBE: &str = r#"<script>
const map = document.querySelector("canvas"), box = map.getBoundingClientRect();
map.dispatchEvent(new MouseEvent("mousemove", { clientX: box.right - 10, clientY: box.bottom - 60 }));
const colour = map.getContext("2d").getImageData(map.width - 10, map.height - 60, 1, 1).data;
document.body.dataset.seen = `${document.querySelectorAll("img, b").length} injected, opacity ${colour[3]}`;
</script>"#;

/// The document after its scripts have run, unless there is no browser.
fn rendered(lab: &Lab, page: &Path) -> Option<String> {
    let browser = env::var("CHROMIUM").unwrap_or("chromium".into());
    if Command::new(&browser).arg("--version").output().is_err() {
        assert!(env::var_os("CI").is_none(), "CI is set, but there is no {browser}");
        let _ = writeln!(std::io::stderr(), "SKIPPED the page: there is no {browser}");
        return None;
    }
    // A lab's host has no way out, and its user is root.
    let mut command = lab.command("node01", "timeout");
    command.args([
        "100",
        &browser,
        "--headless",
        "--disable-gpu",
        "--no-sandbox",
        "--no-first-run",
        "--disable-background-networking",
    ]);
    command.arg(format!("--user-data-dir={}", page.with_extension("profile").display()));
    let output =
        command.arg("--dump-dom").arg(format!("file://{}", page.display())).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    Some(String::from_utf8(output.stdout).unwrap())
}

#[test]
fn names_stay_text_in_the_page_the_terminal_and_the_exports() {
    let host = |n: usize| {
        Host::new(format!("node{n:02}"))
            .nic("eth0", "lan", format!("10.0.0.{n}/24"))
            .dead_end("odd", "")
    };
    let Some(lab) = Lab::new([1, 2].map(host)) else { return };
    let (nic, name) = (NIC.replace('\'', r"'\''"), format!("{HOST}\\033[2J"));
    lab.shell(
        "node02",
        &format!("ip link set eth0 down; ip link set eth0 name lan0 up; ip link set odd down; ip link set odd name '{nic}'"),
    );
    // `hostname` refuses such a name, and the kernel does not.
    lab.shell("node02", &format!("perl -e '$name = \"{name}\"; syscall({SET_HOST_NAME}, $name, length $name) == 0 or die $!'"));
    let job = DoctorJob::new(&lab, 1..=2);
    let page = job.file("report.html");
    let mut job = job.each(|_, command| command.arg("--html").arg(&page)).start();
    let outcome = job.outcome(0);
    assert!(
        outcome.text.contains(HOST) && outcome.text.contains(NIC) && !outcome.text.contains('\x1b')
    );

    let line = outcome.report["exports"]
        .as_array()
        .unwrap()
        .iter()
        .find_map(|line| line.as_str().filter(|line| line.contains("<img")));
    let script = format!(
        "hostname() {{ printf %s \"$NAME\"; }}\n{}\nprintf '%s %s' \"$GLOO_SOCKET_IFNAME\" \"$NCCL_SOCKET_IFNAME\"",
        line.unwrap()
    );
    assert_eq!(
        Command::new("sh")
            .env("NAME", outcome.report["hosts"][1]["name"].as_str().unwrap())
            .args(["-c", &script])
            .output()
            .unwrap()
            .stdout,
        b"lan0 =lan0"
    );

    fs::write(
        &page,
        fs::read_to_string(&page).unwrap().replace("</body>", &format!("{PROBE}</body>")),
    )
    .unwrap();
    let Some(document) = rendered(&lab, &page) else { return };
    assert_mentions(
        &document,
        &["<title>ringway doctor</title>", "data-seen=\"0 injected, opacity 255\""],
    );
    assert_mentions(
        &document,
        &["<h1>All 2 hosts reach each other", "2 of 2 paths work", "&lt;b&gt;: untested"],
    );
    let details = document.split("id=\"details\"").nth(1).unwrap();
    assert_mentions(
        details.split("</div>").next().unwrap(),
        &["node01 \u{2192} &lt;img src=x", "bit/s\n", "round trip", "1500 bytes"],
    );
}
