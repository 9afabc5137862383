"""From files and Hub data sets to streams of rows."""
