"""What drives asv from outside: the verdict, the drill, stored results and the site."""
