//! The report as one page. The page draws itself from the JSON, and puts names only in text nodes.

use crate::report::Report;

impl Report {
    /// The report as one page that needs no other file.
    pub fn to_html(&self) -> String {
        // JSON has `<` only in strings, where this escape means the same and cannot end the script.
        let data = self.to_json().replace('<', "\\u003c");
        let (style, script) = (include_str!("page.css"), include_str!("page.js"));
        format!(
            r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>ringway doctor</title>
<style>
{style}</style>
</head>
<body>
<noscript>This page draws itself with JavaScript. The same report is in the terminal and the JSON.</noscript>
<script type="application/json" id="report">{data}</script>
<script>
{script}</script>
</body>
</html>
"#
        )
    }
}
