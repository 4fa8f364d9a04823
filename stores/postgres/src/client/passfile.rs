//! libpq's password file, usually `~/.pgpass`. It is read for each connection.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::Target;

pub(super) fn look_up(target: &Target) -> Option<String> {
    let file = target.file("passfile", ".pgpass")?;
    if fs::metadata(&file).ok()?.permissions().mode() & 0o077 != 0 {
        tracing::warn!("{file} is ignored, because others can read it; give it mode 600");
        return None;
    }
    password_in(&fs::read_to_string(file).ok()?, target)
}

fn password_in(passfile: &str, target: &Target) -> Option<String> {
    let wanted = [
        target.host().to_owned(),
        target.port().to_string(),
        target.database(),
        target.user(),
    ];
    let lines = passfile.lines().filter(|line| !line.starts_with('#'));
    lines.map(split_fields).find_map(|mut fields| {
        let is_local = target.socket().is_some() && fields[0] == "localhost";
        let matches = |index: usize| fields[index] == "*" || fields[index] == wanted[index];
        let fits = fields.len() >= 5 && (is_local || matches(0)) && (1..4).all(matches);
        fits.then(|| fields.swap_remove(4))
    })
}

fn split_fields(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            other => field.push(other),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_of_a_password_file_that_fits_is_used() {
        let target: Target = "host=/run/x port=1 dbname=shop user=me".parse().unwrap();
        let file = "#*:*:*:*:no\nshort\nother:*:*:*:no\nlocalhost:1:*:me:a\\:b\n*:*:*:*:late";
        assert_eq!(password_in(file, &target).unwrap(), "a:b");
    }
}
