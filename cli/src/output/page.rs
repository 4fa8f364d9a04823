//! Text that is laid out for 80 columns, with colour that only a terminal gets.
//!
//! All that goes in is made harmless, so the only escape sequences in a page are its own styles.

use anstyle::{AnsiColor, Style};
use console::measure_text_width;

use super::escape::{harmless, harmless_line};

const COLUMNS: usize = 80;
const GUTTER: usize = 2;

pub(crate) const PLAIN: Style = Style::new();
pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const FAINT: Style = Style::new().dimmed();
pub(crate) const GOOD: Style = AnsiColor::Green.on_default().bold();
pub(crate) const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
pub(crate) const BAD: Style = AnsiColor::Red.on_default().bold();

/// A piece of one line.
#[derive(Clone)]
pub(crate) struct Span {
    style: Style,
    text: String,
}

impl Span {
    pub(crate) fn new(style: Style, text: impl AsRef<str>) -> Self {
        let text = harmless_line(text.as_ref());
        Self { style, text }
    }

    pub(crate) fn plain(text: impl AsRef<str>) -> Self {
        Self::new(PLAIN, text)
    }

    fn width(&self) -> usize {
        measure_text_width(&self.text)
    }

    fn styled(&self) -> String {
        format!("{0}{1}{0:#}", self.style, self.text)
    }

    /// What a line may break between. A command in backticks is bold, and stays unsplit if it fits `columns`.
    fn words(&self, columns: usize) -> Vec<Self> {
        let mut words = Vec::new();
        let mut rest = self.text.trim_start_matches(' ');
        while !rest.is_empty() {
            let command = rest.strip_prefix('`').and_then(|inner| inner.find('`'));
            let command = command.filter(|length| length + 3 <= columns);
            let from = command.map_or(0, |length| length + 1);
            let end = rest[from..].find(' ').map_or(rest.len(), |at| from + at);
            words.push(Self {
                style: command.map_or(self.style, |_| self.style.bold()),
                text: rest[..end].to_owned(),
            });
            rest = rest[end..].trim_start_matches(' ');
        }
        words
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Align {
    Left,
    Right,
}

#[derive(Default)]
pub(crate) struct Page {
    lines: Vec<String>,
}

/// Text that is shown as it is, with its own line breaks.
impl<T: AsRef<str>> From<T> for Page {
    fn from(text: T) -> Self {
        let lines = vec![harmless(text.as_ref())];
        Self { lines }
    }
}

impl Page {
    /// An empty line between two parts.
    pub(crate) fn gap(&mut self) {
        self.lines.push(String::new());
    }

    /// A paragraph in one style.
    pub(crate) fn text(&mut self, indent: usize, style: Style, text: impl AsRef<str>) {
        self.paragraph(indent, &[Span::new(style, text)]);
    }

    /// Spans with a space between them, wrapped.
    pub(crate) fn paragraph(&mut self, indent: usize, spans: &[Span]) {
        self.wrap(" ".repeat(indent), indent, spans);
    }

    /// A paragraph that hangs beside labels, each padded to its width.
    pub(crate) fn item(&mut self, labels: &[(Span, usize)], text: &str) {
        let pad = |(label, width): &(Span, usize)| {
            label.styled() + &" ".repeat(width.saturating_sub(label.width()))
        };
        let indent = labels.iter().map(|(_, width)| width).sum();
        self.wrap(
            labels.iter().map(pad).collect(),
            indent,
            &[Span::plain(text)],
        );
    }

    /// A word that is longer than a line, such as a path, stays unsplit so that it can be copied.
    fn wrap(&mut self, mut margin: String, indent: usize, spans: &[Span]) {
        let columns = COLUMNS.saturating_sub(indent);
        let mut words = spans.iter().flat_map(|span| span.words(columns)).peekable();
        while let Some(first) = words.next() {
            let mut used = first.width();
            let mut line = vec![first];
            while let Some(word) = words.next_if(|word| used + 1 + word.width() <= columns) {
                used += 1 + word.width();
                match line.last_mut().filter(|last| last.style == word.style) {
                    Some(last) => last.text += &format!(" {}", word.text),
                    None => line.push(word),
                }
            }
            let margin = std::mem::replace(&mut margin, " ".repeat(indent));
            let line: Vec<_> = line.iter().map(Span::styled).collect();
            self.lines.push(margin + &line.join(" "));
        }
    }

    pub(crate) fn table<const N: usize>(
        &mut self,
        columns: [(&str, Align); N],
        rows: impl IntoIterator<Item = [Span; N]>,
    ) {
        let header = columns.map(|(title, _)| Span::new(FAINT, title));
        let rows: Vec<_> = std::iter::once(header).chain(rows).collect();
        self.lines
            .extend(aligned(&rows, columns.map(|(_, align)| align)));
    }

    pub(crate) fn styled(&self) -> String {
        self.lines.join("\n")
    }

    pub(crate) fn plain(&self) -> String {
        anstream::adapter::strip_str(&self.styled()).to_string()
    }
}

/// Columns that line up, with no borders and no styles.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut cells = vec![header.map(Span::plain)];
    cells.extend(rows.into_iter().map(|row| row.map(Span::plain)));
    aligned(&cells, [Align::Left; N]).join("\n")
}

/// A line for each row, with each column as wide as its widest cell.
fn aligned<const N: usize>(rows: &[[Span; N]], aligns: [Align; N]) -> Vec<String> {
    let mut lines = vec![String::new(); rows.len()];
    for (column, align) in aligns.into_iter().enumerate() {
        let cells = rows.iter().map(|row| &row[column]);
        let width = cells.clone().map(Span::width).max().unwrap_or(0);
        for (line, cell) in lines.iter_mut().zip(cells) {
            let slack = width - cell.width();
            let before = if align == Align::Right { slack } else { 0 };
            *line += &(" ".repeat(before) + &cell.styled() + &" ".repeat(slack - before + GUTTER));
        }
    }
    lines.iter().map(|line| line.trim_end().into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_breaks_neither_within_a_command_nor_at_the_word_of_a_peer() {
        let mut page = Page::default();
        let filler = "x".repeat(60);
        let text = format!("{filler} run `twinlog audit --repair`; a\nok:\x1b[2J");
        page.paragraph(4, &[Span::plain(text)]);
        let second = "`twinlog audit --repair`; a\\nok:\\u{1b}[2J";
        assert_eq!(page.plain(), format!("    {filler} run\n    {second}"));
    }

    #[test]
    fn columns_line_up_whatever_their_colour_and_script() {
        let mut page = Page::default();
        let rows = [("東京", "7"), ("b", "1200")]
            .map(|(name, count)| [Span::new(GOOD, name), Span::plain(count)]);
        page.table([("N", Align::Left), ("LAG", Align::Right)], rows);
        assert_eq!(page.plain(), "N      LAG\n東京     7\nb     1200");
    }
}
