#!/usr/bin/perl
# Follows the calling contract of Kaldi's queue scripts, unsafe quoting included, and submits to Slurm:
#     slurm.pl [--option value]... LOG words...
use strict;
use Cwd;

my %flags = ("--gpu" => "--gres=gpu:", "--num-threads" => "--cpus-per-task=");
my @options;
while ($ARGV[0] =~ /^--/) {
    my ($name, $value) = splice @ARGV, 0, 2;
    $flags{$name} or die "slurm.pl: the option $name is not described in the configuration\n";
    push @options, $flags{$name} . $value;
}
my ($log, @words) = @ARGV;
my $line = join " ", map { /^\S+$/ ? $_ : /"/ ? "'$_'" : "\"$_\"" } @words;
my $folder = getcwd;

open my $script, ">", "$log.sh" or die "slurm.pl: cannot write $log.sh\n";
print $script <<END;
#!/bin/bash
cd "$folder"
echo "# Running on \$(hostname)" > $log
( $line ) >> $log 2>&1
status=\$?
echo "# Finished at \$(date) with status \$status" >> $log
echo \$status > $log.done
END
close $script;

my $job;
$SIG{INT} = $SIG{TERM} = sub { system "scancel", $job if $job; exit 2 };
# A whole node for each job, so that the tests know where they run.
$job = `sbatch --parsable --exclusive --no-requeue --export=PATH --output=/dev/null @options $log.sh`;
exit 1 if $?;
chomp $job;
for (my $turn = 1; !-s "$log.done"; $turn++) {
    select undef, undef, undef, 0.05;
    exit 1 if $turn % 40 == 0 && `squeue --noheader --jobs=$job` eq "" && !-s "$log.done";
}
open my $done, "<", "$log.done";
exit(<$done> == 0 ? 0 : 1);
